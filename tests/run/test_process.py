"""Signals, files and the exit status pass through `aiter-gemm run` as if it were not there."""

import os
import pty
import signal
import subprocess
import sys
import threading

import pytest

from support import ROOT

# The module needs only the standard library, so this starts at once.
OUTSIDE = """
import os, runpy, sys
process = runpy.run_path(sys.argv[1])
process["end_as"](process["wait_for"]([sys.executable, "-c", sys.argv[3]], os.environ, sys.argv[2]))
"""
# SIGUSR2 asks for the report. It is passed on after whatever was sent before it.
COUNTER = """
import os, signal
seen, told = os.pipe()
os.set_blocking(told, False)
signal.set_wakeup_fd(told)
for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2):
    signal.signal(each, lambda *arguments: None)
print("ready", flush=True)
while (number := os.read(seen, 1)[0]) != signal.SIGUSR2:
    print(number, flush=True)
"""


@pytest.fixture
def start(tmp_path):
    started, timers = [], []

    def start(program, before=(), **options):
        (tmp_path / "run").mkdir()
        command = [*before, sys.executable, "-c", OUTSIDE, ROOT / "tuner/launch/process.py", tmp_path / "run", program]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE} | options
        started.append(subprocess.Popen(command, text=True, start_new_session=True, **options))
        timers.append(threading.Timer(120, started[-1].kill))  # A lost signal must fail the test, not hang it.
        timers[-1].start()
        return started[-1]

    yield start
    for timer in timers:
        timer.cancel()
    for each in started:
        with each:
            each.kill()


def signals_seen(outside, send):
    assert outside.stdout.readline() == "ready\n"
    send()
    first = outside.stdout.readline()
    outside.send_signal(signal.SIGUSR2)
    rest = outside.stdout.read()
    assert outside.wait() == 0
    return list(map(int, (first + rest).split()))


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_arrives_once(start, kill, number):
    outside = start(COUNTER)
    assert signals_seen(outside, lambda: kill(outside.pid, number)) == [number]


def test_ctrl_c_at_a_terminal_arrives_once(start):
    keyboard, terminal = pty.openpty()
    takes_it = "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"
    outside = start(COUNTER, [sys.executable, "-c", takes_it], stdin=terminal)
    assert signals_seen(outside, lambda: os.write(keyboard, b"\x03")) == [signal.SIGINT]
    os.close(keyboard)
    os.close(terminal)


def test_a_command_that_leaves_the_group_still_gets_its_signals(start):
    outside = start(f"import os; os.setsid()\n{COUNTER}")
    assert signals_seen(outside, lambda: os.killpg(outside.pid, signal.SIGTERM)) == [signal.SIGTERM]


@pytest.mark.parametrize("status", [0, 3, -signal.SIGTERM, -signal.SIGKILL, -signal.SIGINT, -signal.SIGPIPE])
def test_it_ends_as_the_command_did(start, status):
    dies = f"import os; os.execvp('sh', ['sh', '-c', 'kill -{-status} $$'])"
    resets = "import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)\n"
    assert start(resets + dies if status < 0 else f"raise SystemExit({status})").wait() == status


def test_to_kill_it_kills_the_command(start):
    outside = start(COUNTER)
    assert outside.stdout.readline() == "ready\n"
    outside.kill()
    assert outside.stdout.read() == ""  # The pipe closes only when the command has gone.


def test_what_nohup_ignores_stays_ignored(start):
    outside = start("import signal; print(signal.getsignal(signal.SIGHUP).name)", ["nohup"])
    assert outside.stdout.read() == "SIG_IGN\n"


def test_input_and_other_open_files_are_the_commands(start):
    reading, writing = os.pipe()
    program = f"import os; os.write({writing}, input().encode())"
    outside = start(program, stdin=subprocess.PIPE, pass_fds=[writing])
    assert outside.communicate("text\n")[0] == "" and os.read(reading, 9) == b"text"
    os.close(reading)
    os.close(writing)
