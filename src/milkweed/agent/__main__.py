"""Started by `run` as: python -m milkweed.agent SESSION SHIMS_FD RUNS_FD"""

import gc
import logging
import os
import resource
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from milkweed.agent.node import Node
from milkweed.session import SessionDirectory

# A scheduler sends these to every process of a job. They are for the command: we end when it does.
IGNORED = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU", "IO", "TSTP", "PWR")


def _settle_in() -> None:
    for name in IGNORED:
        signal.signal(signal.Signals[f"SIG{name}"], signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.chdir("/")
    os.umask(0o077)
    threading.stack_size(1 << 20)
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # The rank that started us may be bound to one core. The job's cgroup still limits this.
    with suppress(OSError):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    gc.freeze()


def _open_log(path: Path) -> TextIO:
    """A pipe's reader may be late, slow or missing: lines are dropped rather than waited for."""
    access = os.O_RDWR if path.is_fifo() else os.O_WRONLY
    flags = access | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY
    return open(os.open(path, flags, 0o666), "w", errors="backslashreplace")


def _start_log(path: Path | None) -> str | None:
    """Returns what went wrong with it, if anything did."""
    trouble = None
    logging.raiseExceptions = False
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    handlers[0].setLevel(logging.ERROR)
    if path:
        try:
            handlers.append(logging.StreamHandler(_open_log(path)))
        except OSError as error:
            trouble = f"cannot write {path}: {error.strerror}"
    line = f"%(asctime)s {socket.gethostname()} %(process)d %(levelname)s %(message)s"
    logging.basicConfig(
        level=logging.INFO if path else logging.ERROR, format=line, handlers=handlers
    )
    return trouble


def main() -> None:
    session = SessionDirectory(Path(sys.argv[1]))
    shims, runs = (socket.socket(fileno=int(number)) for number in sys.argv[2:])
    trouble = _start_log(session.settings.log)
    _settle_in()
    node = Node(session, shims, runs)
    if trouble:
        node.warn(trouble)
    node.live()
    os._exit(0)  # other threads may be blocked on the source


if __name__ == "__main__":
    main()
