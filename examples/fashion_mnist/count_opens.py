"""Counts the opens of files in some directories, by asking the kernel rather than milkweed."""

import ctypes
import os
import select
import struct
import threading
from collections import Counter
from contextlib import contextmanager

IN_ACCESS, IN_CLOSE_NOWRITE, IN_OPEN, IN_Q_OVERFLOW, IN_ISDIR = 0x1, 0x10, 0x20, 0x4000, 0x40000000
EVENT = struct.Struct("iIII")


@contextmanager
def count_opens(directories, only_if_read=False):
    """Gives a Counter, with an entry for each file that is opened before the block ends."""
    libc = ctypes.CDLL(None, use_errno=True)
    queue = libc.inotify_init1(os.O_CLOEXEC)
    # The closes keep the kernel from merging two opens of one file into one event.
    wanted = IN_OPEN | IN_CLOSE_NOWRITE | (IN_ACCESS if only_if_read else 0)
    for directory in directories:
        if libc.inotify_add_watch(queue, os.fsencode(directory), wanted) < 0:
            raise OSError(ctypes.get_errno(), f"cannot watch {directory}")
    chunks, ended = [], threading.Event()

    def drain():
        while (ready := select.select([queue], [], [], 0.1)[0]) or not ended.is_set():
            if ready:
                chunks.append(os.read(queue, 1 << 20))
            ended.wait(0.01)

    opens, thread = Counter(), threading.Thread(target=drain)
    thread.start()
    try:
        yield opens
    finally:
        ended.set()
        thread.join()
        os.close(queue)
    opens.update(_opened_files(b"".join(chunks), only_if_read))


def _opened_files(events, only_if_read):
    offset, being_read = 0, set()
    while offset < len(events):
        directory, mask, _, length = EVENT.unpack_from(events, offset)
        offset += EVENT.size + length
        if mask & IN_Q_OVERFLOW:
            raise OSError("inotify dropped events: raise fs.inotify.max_queued_events")
        if mask & IN_ISDIR:
            continue
        file = directory, events[offset - length : offset]
        if mask & IN_OPEN:
            being_read.discard(file)
        if mask & (IN_ACCESS if only_if_read else IN_OPEN) and file not in being_read:
            yield file
        if mask & IN_ACCESS:
            being_read.add(file)
