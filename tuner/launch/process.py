"""Runs a command as if nothing stood in front of it: the same files, terminal, signals and end."""

import contextlib
import os
import resource
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

_PASSED_ON = (
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM,
)  # fmt: skip
_LOOK_SECONDS = 1  # in case SIGCHLD is blocked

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
    try:
        with _arrivals() as arrived:
            process = subprocess.Popen(command, env=environment, close_fds=False)
            _tell(witness, process.pid)
            for number in arrived(0):  # The command may not have been there for these.
                _has_reached(witness, number)
                process.send_signal(number)
            while process.poll() is None:
                for number in arrived(_LOOK_SECONDS):
                    with contextlib.suppress(OSError):
                        if not _has_reached(witness, number) or os.getpgid(process.pid) != os.getpgrp():
                            process.send_signal(number)
            return process.returncode
    finally:
        with witness:
            witness.kill()
            witness.wait()


@contextlib.contextmanager
def _arrivals() -> Iterator[Callable[[float], list[int]]]:
    """Gives a function that waits for signals, or for a child's end. Work inside handlers could nest, and mix answers.

    The handlers stay, so that a second Ctrl-C costs neither the summary nor the status.
    """
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    before = signal.set_wakeup_fd(writing)
    for each in (*_PASSED_ON, signal.SIGCHLD):
        if each == signal.SIGCHLD or signal.getsignal(each) != signal.SIG_IGN:  # As under nohup, it stays ignored.
            signal.signal(each, lambda number, frame: None)

    def arrived(seconds: float) -> list[int]:
        numbers = os.read(reading, 256) if select.select([reading], [], [], seconds)[0] else b""
        return [number for number in numbers if number in _PASSED_ON]

    try:
        yield arrived
    finally:
        signal.set_wakeup_fd(before)
        os.close(reading)
        os.close(writing)


def _tell(witness: Any, number: int) -> None:
    with contextlib.suppress(OSError):
        witness.stdin.write(b"%d\n" % number)


def _has_reached(witness: Any, number: int) -> bool:
    _tell(witness, number)
    return bool(witness.stdout.readline() == b"1\n")


def end_as(status: int) -> NoReturn:
    """A shell stops its script only for a command that the signal has really ended."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core would replace the command's.
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)  # torch is slow to unload.
