"""Runs the user's command so that its streams, signals and exit status are its own."""

import ctypes
import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from milkweed.base.console import say

PASSED_ON = {
    signal.Signals[f"SIG{name}"]
    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU", "URG", "PWR")
} | set(range(signal.SIGRTMIN, signal.SIGRTMAX + 1))
WATCHED = {*PASSED_ON, signal.SIGCHLD}
PR_SET_PDEATHSIG = 1
BROADCAST_SECONDS = 0.05  # a scheduler signals a job's processes one by one


def original_environment() -> dict[str, str]:
    """Returns the environment without the LC_CTYPE that Python adds in the C locale."""
    environment = dict(os.environ)
    with suppress(OSError):
        variables = Path("/proc/self/environ").read_bytes().split(b"\0")
        environment.pop("LC_CTYPE", None)
        for variable in variables:
            if variable.startswith(b"LC_CTYPE="):
                environment["LC_CTYPE"] = os.fsdecode(variable.partition(b"=")[2])
    return environment


def leave_tidily_on_signals() -> None:
    """Makes SIGTERM and SIGHUP exit tidily, until `run_command` blocks them."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))


class _Witness:
    """An idle process beside the command. A signal that reached it too was sent to the whole job,
    so the command has it already, and a second could cut its checkpoint short."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        with suppress(OSError):  # it inherits our blocked signals, which stay pending for us to see
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
            self._process = subprocess.Popen(["cat"], stderr=subprocess.DEVNULL, env={}, **pipes)  # type: ignore[call-overload]

    def saw(self, number: int) -> bool:
        deadline = time.monotonic() + BROADCAST_SECONDS
        while self._process and self._process.poll() is None:
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{self._process.pid}/status").read_text()
                if int(status.split("ShdPnd:")[1].split()[0], 16) >> number - 1 & 1:
                    return True
            if time.monotonic() > deadline:
                break
            time.sleep(0.005)
        return False

    def dismiss(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()


def _start(
    command: list[str], environment: Mapping[str, str], mask: set[int], reaps_itself: bool
) -> subprocess.Popen[bytes]:
    prctl = ctypes.CDLL(None).prctl

    def become_the_command() -> None:
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # killing us kills it, as it would under `env`
        if reaps_itself:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def start(words: list[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            words, env=environment, close_fds=False, preexec_fn=become_the_command
        )

    if not command[0]:
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
    try:
        return start(command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        return start(["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]])


def run_command(command: list[str], environment: Mapping[str, str]) -> int:
    """Returns the exit status, or minus the signal that ended it.

    Other threads must block all signals. Those that we pass on are still blocked on return, so a
    late one cannot cut the clean-up short; `is_interrupted` looks at them.
    """
    reaps_itself = signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN
    mask = {int(number) for number in signal.pthread_sigmask(signal.SIG_BLOCK, WATCHED)}
    try:
        child = _start(command, environment, mask, reaps_itself)
    except OSError as error:
        say(f"cannot run {command[0]!r}: {error.strerror}")
        return 127 if error.errno == errno.ENOENT else 126
    witness = _Witness()
    try:
        while child.poll() is None:
            sent = signal.sigwaitinfo(WATCHED)
            if sent.si_signo == signal.SIGCHLD:
                continue
            reached_the_job = witness.saw(sent.si_signo)
            if reached_the_job:
                used, witness = witness, _Witness()
                used.dismiss()
            with suppress(ProcessLookupError):
                if not reached_the_job or os.getpgid(child.pid) != os.getpgrp():
                    child.send_signal(sent.si_signo)
    finally:
        witness.dismiss()
    return child.returncode


def is_interrupted() -> bool:
    return bool(
        signal.sigpending() & {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
    )
