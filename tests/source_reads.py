"""Which files' content was read at the source, as the kernel tells it. A checked open reads none."""

import ctypes
import os
import struct
from collections import Counter
from contextlib import contextmanager, suppress

IN_ACCESS, IN_CLOSE_NOWRITE, IN_Q_OVERFLOW, IN_ISDIR = 0x1, 0x10, 0x4000, 0x40000000
EVENT = struct.Struct("iIII")


@contextmanager
def files_read_in(root):
    """A Counter by path, complete when the block ends. The kernel merges reads of a file that follow
    each other, so closes are watched too, which keep those of two descriptors apart."""
    libc, paths, events = ctypes.CDLL(None), Counter(), b""
    queue = libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK)
    try:
        folders = {
            libc.inotify_add_watch(queue, os.fsencode(folder), IN_ACCESS | IN_CLOSE_NOWRITE): folder
            for folder, _, _ in os.walk(root)
        }
        assert folders and -1 not in folders, f"cannot watch {root}"
        yield paths
        with suppress(BlockingIOError):
            while True:
                events += os.read(queue, 1 << 20)
    finally:
        os.close(queue)
    offset = 0
    while offset < len(events):
        watch, mask, _, length = EVENT.unpack_from(events, offset)
        offset += EVENT.size + length
        assert not mask & IN_Q_OVERFLOW, "inotify dropped events"
        if mask & IN_ACCESS and not mask & IN_ISDIR:
            name = os.fsdecode(events[offset - length : offset].rstrip(b"\0"))
            paths[os.path.join(folders[watch], name)] += 1
