"""Sets up the agent's process: signals, limits and the log."""

import ctypes
import logging
import os
import resource
import signal
import socket
import threading
from contextlib import suppress
from pathlib import Path

from milkweed.abi.session import SessionDirectory
from milkweed.agent.life import Life
from milkweed.base.console import printable
from milkweed.base.start_up import end_start_up
from milkweed.pool import require_encryption

# A scheduler sends these to every process of a job. They are for the command: we end when it does.
IGNORED = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU", "IO", "TSTP", "PWR")
M_ARENA_MAX = -8  # as in malloc.h


def _settle_in() -> None:
    for name in IGNORED:
        signal.signal(signal.Signals[f"SIG{name}"], signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.chdir("/")
    os.umask(0o077)
    threading.stack_size(1 << 20)
    # glibc would give our threads up to eight heaps a core, each of which keeps what it has freed.
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 2)
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # The rank that started us may be bound to one core. The job's cgroup still limits this.
    with suppress(OSError):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    end_start_up()


class _OneLineFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def _start_log(descriptor: int | None = None) -> None:
    logging.raiseExceptions = False
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    handlers[0].setLevel(logging.ERROR)
    if descriptor is not None:
        stream = open(descriptor, "w", errors="backslashreplace")  # noqa: SIM115
        handlers.append(logging.StreamHandler(stream))
    line = f"%(asctime)s {socket.gethostname()} %(process)d %(levelname)s %(message)s"
    for handler in handlers:
        handler.setFormatter(_OneLineFormatter(line))
    level = logging.ERROR if descriptor is None else logging.INFO
    logging.basicConfig(level=level, handlers=handlers)


def main(arguments: list[str]) -> None:
    session = SessionDirectory(Path(arguments[0]))
    shims, wrappers, *log = map(int, arguments[1:])
    _start_log(*log)
    _settle_in()
    if session.settings.encrypt:
        require_encryption()
    Life(session, socket.socket(fileno=shims), socket.socket(fileno=wrappers)).live()
    os._exit(0)  # other threads may be blocked on the source
