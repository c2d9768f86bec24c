"""Files that the user names for our output, which may be pipes, or the job's own streams."""

import os
from contextlib import suppress
from pathlib import Path


def own_output(path: Path) -> int | None:
    """Returns 1 or 2 if the path is our stdout or stderr, which opening it anew would overwrite."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def open_log(path: Path) -> int:
    """Opens the log so that it never blocks, since a pipe's reader may be late, slow or missing."""
    if (descriptor := own_output(path)) is not None:
        return os.dup(descriptor)
    access = os.O_RDWR if path.is_fifo() else os.O_WRONLY
    return os.open(path, access | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY, 0o600)
