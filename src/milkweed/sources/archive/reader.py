"""Gives a parser the file that it expects, and asks the source for large blocks."""

import io
import threading
from collections.abc import Callable
from concurrent.futures import Future

from milkweed.abi.layout import CHUNK_SIZE
from milkweed.base.threads import Workers

SMALLEST_BLOCK = 32 << 10
BLOCKS_AHEAD = 3

ReadRange = Callable[[int, int], bytes]  # takes a start and a size; gives less only at the end


class Reader(io.RawIOBase):
    """A file whose blocks grow while it is read in order, and are small again after a jump."""

    def __init__(
        self,
        read_range: ReadRange,
        size: int | None,
        on_block: Callable[[int, bytes], None] = lambda *_: None,
        largest_block: int = CHUNK_SIZE,
    ) -> None:
        """With no size it is a stream, which is read through where a file would be skipped."""
        self._read_range, self._size, self._on_block = read_range, size, on_block
        self._largest = largest_block
        self._position = self._start = 0
        self._block = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size or 0)[whence]
        if position < 0:
            raise OSError("before the start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and 0 <= (at := self._position - self._start) <= at + size <= len(
            self._block
        ):
            self._position += size
            return self._block[at : at + size]
        left, parts = 1 << 62 if size is None or size < 0 else size, []
        while left:
            at = self._position - self._start
            if 0 <= at < len(self._block):
                parts.append(part := self._block[at : at + left])
                self._position, left = self._position + len(part), left - len(part)
            elif not self._load():
                break
        return b"".join(parts)

    def _load(self) -> bool:
        end = self._start + len(self._block)
        gap = self._position - end
        if gap >= 0 and (gap < self._largest or self._size is None):
            start, size = end, min(2 * len(self._block), self._largest) or self._largest
        else:
            start, size = self._position, min(SMALLEST_BLOCK, self._largest)
        if self._size is not None and (size := min(size, self._size - start)) <= 0:
            return False
        if block := self._read_range(start, size):
            self._start, self._block = start, block
            self._on_block(start, block)
        return bool(block)


class NearestFirst:
    """A ReadRange that lets one thread in at a time: the nearest ahead, since going back in a
    compressed stream may mean starting again."""

    def __init__(self, read_range: ReadRange) -> None:
        self._read_range = read_range
        self._waiting: list[int] = []
        self._turn = threading.Condition()
        self._position, self._is_busy = 0, False

    def __call__(self, start: int, size: int) -> bytes:
        with self._turn:
            self._waiting.append(start)
            self._turn.wait_for(lambda: not self._is_busy and self._next() == start)
            self._waiting.remove(start)
            self._position, self._is_busy = start + size, True
        try:
            return self._read_range(start, size)
        finally:
            with self._turn:
                self._is_busy = False
                self._turn.notify_all()

    def _next(self) -> int:
        return min(self._waiting, key=lambda start: (start < self._position, start))


class ReadingAhead:
    """A ReadRange that has the next blocks under way once they are large."""

    def __init__(self, read_range: ReadRange, size: int) -> None:
        self._read_range, self._size = read_range, size
        self._workers = Workers(BLOCKS_AHEAD)
        self._coming: dict[tuple[int, int], Future[bytes]] = {}
        self._in_a_row = 0

    def __call__(self, start: int, size: int) -> bytes:
        wanted, before = self._coming.pop((start, size), None), self._coming
        self._in_a_row = self._in_a_row + 1 if size == CHUNK_SIZE else 0
        self._coming = {}
        for ahead in range(1, min(self._in_a_row - 1, BLOCKS_AHEAD) + 1):
            if (left := self._size - (at := start + ahead * size)) > 0:
                block = at, min(size, left)
                coming = before.get(block) or self._workers.submit(self._read_range, *block)
                self._coming[block] = coming
        return wanted.result() if wanted else self._read_range(start, size)

    def close(self) -> None:
        self._workers.close()
