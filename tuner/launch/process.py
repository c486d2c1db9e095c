"""Runs a command as if nothing stood in front of it: the same files, terminal, signals and end."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

_PASSED_ON = (
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM,
)  # fmt: skip

# The command stays in our process group, so that the terminal and job control work. What is sent to the group, as
# Ctrl-C is, reaches it directly, and must not be passed on too. A signal does not say to whom it was sent, so a third
# member of the group keeps its own pending, and is asked. It also outlives our SIGKILL, and passes that on.
_WITNESS = """
import os, signal, sys
command = int(sys.stdin.readline() or 0)
for line in sys.stdin:
    print(int(signal.sigtimedwait([int(line)], 0.05) is not None), flush=True)
if command:
    try:
        os.kill(command, signal.SIGKILL)
    except OSError:
        pass
    import shutil
    shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


def wait_for(command: Sequence[str], environment: Mapping[str, str], folder: str) -> int:
    """The exit status, or the signal that ended it, negated. Raises `OSError` if it cannot start.

    `folder` is removed if this process is killed.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    try:
        witness = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WITNESS, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL, bufsize=0,
        )  # fmt: skip
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    process: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def tell(number: int) -> None:
        with contextlib.suppress(OSError):
            witness.stdin.write(b"%d\n" % number)  # type: ignore[union-attr]

    def pass_on(number: int, frame: object = None) -> None:
        if process is None:
            return early.append(number)
        tell(number)
        was_for_the_group = witness.stdout.read(2) == b"1\n"  # type: ignore[union-attr]
        with contextlib.suppress(OSError):
            if not was_for_the_group or os.getpgid(process.pid) != os.getpgrp():
                process.send_signal(number)

    # One that is ignored, as under nohup, stays so for the command.
    before = {each: signal.signal(each, pass_on) for each in _PASSED_ON if signal.getsignal(each) != signal.SIG_IGN}
    try:
        started = subprocess.Popen(command, env=environment, close_fds=False)
        tell(started.pid)
        process = started
        for number in early:
            process.send_signal(number)
        return process.wait()
    finally:
        for each, handler in before.items():  # A second Ctrl-C must not cost the summary or the status.
            signal.signal(each, signal.SIG_IGN if process else handler)
        with witness:
            witness.kill()
            witness.wait()


def end_as(status: int) -> NoReturn:
    """A shell stops its script only for a command that the signal has really ended."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core would replace the command's.
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)  # torch is slow to unload.
