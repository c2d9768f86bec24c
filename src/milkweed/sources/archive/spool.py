"""Holds sections of archives on this node's disk, from the pass for their index until the catalog
lets them become copies."""

import mmap
import os
import threading
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple


class _Extent(NamedTuple):
    start: int  # in the archive
    end: int
    at: int  # in the spool's file


class Spool:
    def __init__(self, open_file: Callable[[], tuple[int, int] | None]) -> None:
        self._open_file = open_file
        self._extents: defaultdict[bytes, list[_Extent]] = defaultdict(list)  # by the archive's tag
        self._lock = threading.Lock()
        self._used, self._is_closed = 0, False

    @cached_property
    def _file(self) -> tuple[int, int]:
        """Returns the descriptor of the spool's file, and the room that it may take."""
        return self._open_file() or (-1, 0)

    def __bool__(self) -> bool:
        return any(self._extents.values())

    def add(self, tag: bytes, start: int, content: bytes) -> bool:
        """Stores bytes of an archive. Returns False if there is no room."""
        with self._lock, suppress(OSError):
            fits = not self._is_closed and self._used + len(content) <= self._file[1]
            if fits and os.pwrite(self._file[0], content, self._used) == len(content):
                insort(self._extents[tag], _Extent(start, start + len(content), self._used))
                self._used += -(-len(content) // mmap.PAGESIZE) * mmap.PAGESIZE
                return True
        return False

    def _parts(self, tag: bytes, start: int, end: int) -> list[tuple[int, int]] | None:
        """Returns the size and the place in the file of each part of a range, if all are here."""
        extents, parts = self._extents.get(tag, []), []
        index = bisect_right(extents, start, key=lambda extent: extent.start) - 1
        while start < end:
            if not 0 <= index < len(extents):
                return None
            if not (extent := extents[index]).start <= start < extent.end:
                return None
            parts.append((min(end, extent.end) - start, extent.at + start - extent.start))
            start, index = extent.end, index + 1
        return parts

    def has(self, tag: bytes, start: int, size: int) -> bool:
        with self._lock:
            return bool(self._parts(tag, start, start + size))

    def read(self, tag: bytes, start: int, size: int) -> bytes | None:
        with self._lock, suppress(OSError):
            if parts := self._parts(tag, start, start + size):
                content = b"".join(os.pread(self._file[0], *part) for part in parts)
                return content if len(content) == size else None
        return None

    def drop_before(self, tag: bytes, position: int) -> None:
        with self._lock:
            extents = self._extents[tag]
            while extents and extents[0].end <= position:
                start, end, at = extents.pop(0)
                # This is Python's only way to punch a hole.
                with suppress(OSError), mmap.mmap(self._file[0], end - start, offset=at) as pages:
                    pages.madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        with self._lock:
            if "_file" in vars(self) and self._file[0] >= 0 and not self._is_closed:
                os.close(self._file[0])
            self._extents.clear()
            self._is_closed = True
