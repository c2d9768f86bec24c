"""Unpacks compressed streams: once through, for their seek points, and later from the nearest one."""

import bz2
import gzip
import io
import lzma
import queue
import struct
import sys
import threading
import zlib
from bisect import bisect_right
from collections.abc import Callable
from typing import Any, Protocol

import indexed_gzip

from milkweed.abi.layout import CHUNK_SIZE
from milkweed.base.threads import Workers
from milkweed.sources.archive.files import Format
from milkweed.sources.archive.reader import Reader, ReadRange

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PACKED_BLOCK = 1 << 20
LEAST_SPACING, MOST_POINTS = 4 << 20, 4096  # each of gzip's takes 32 KiB
POINT = struct.Struct("<QQ")  # where a frame starts: unpacked, and packed
DAMAGE = (zlib.error, zstd.ZstdError, lzma.LZMAError, OSError)  # bz2 and gzip raise the last
# For `zstd --long`.
LONGEST_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
DECOMPRESSORS: dict[Format, Callable[[], Any]] = {
    Format.ZSTD: lambda: zstd.ZstdDecompressor(options=LONGEST_WINDOW),
    Format.BZIP2: bz2.BZ2Decompressor,
    Format.XZ: lzma.LZMADecompressor,
}


class Pass(Protocol):
    """Through a whole stream, in order. Raises EOFError if it is cut short, or one of DAMAGE."""

    def read_range(self, start: int, size: int) -> bytes: ...

    def seek_points(self) -> bytes:
        """Once the end has been read."""

    def longest_stretch(self) -> int:
        """Between two seek points."""

    def close(self) -> None: ...


def begin_pass(kind: Format, read_packed: ReadRange, size: int) -> Pass:
    if kind == Format.GZIP:
        return _GzipPass(read_packed, size)
    return _Frames(kind, Reader(read_packed, size))


def open_at_random(kind: Format, read_packed: ReadRange, size: int, points: bytes) -> ReadRange:
    """Without the points, it finds them as it goes."""
    packed = Reader(read_packed, size, largest_block=PACKED_BLOCK)
    if kind == Format.GZIP:
        return _Elevator(_Gzip(packed, size, points).read_range)
    return _Elevator(_Frames(kind, packed, points).read_range)


class _Elevator:
    """Lets one reader in at a time: the nearest ahead, since going back may mean starting again."""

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


class _Frames:
    """A stream of independent frames, whose starts are the only seek points that it can have."""

    def __init__(self, kind: Format, packed: Reader, points: bytes = b"") -> None:
        self._new_decompressor, self._packed = DECOMPRESSORS[kind], packed
        self._points: list[tuple[int, int]] = [*POINT.iter_unpack(points)] or [(0, 0)]
        self._position = 0
        self._decompressor: Any = None  # between frames

    def read_range(self, start: int, size: int) -> bytes:
        unpacked, packed = self._points[bisect_right(self._points, (start, sys.maxsize)) - 1]
        if not unpacked <= self._position <= start:
            self._position, self._decompressor = unpacked, None
            self._packed.seek(packed)
        try:
            while self._position < start and self._unpack(min(start - self._position, CHUNK_SIZE)):
                pass
            parts = []
            while size and (part := self._unpack(size)):
                parts.append(part)
                size -= len(part)
        except BaseException:
            self._position = sys.maxsize  # so that the next read starts afresh
            raise
        return b"".join(parts)

    def _unpack(self, most: int) -> bytes:
        """Nothing only at the end."""
        while True:
            if not self._decompressor and not self._begin_frame():
                return b""
            given = b""
            if self._decompressor.needs_input and not (given := self._packed.read(64 << 10)):
                raise EOFError
            part: bytes = self._decompressor.decompress(given, most)
            self._position += len(part)
            if self._decompressor.eof:
                self._packed.seek(-len(self._decompressor.unused_data), io.SEEK_CUR)
                self._decompressor = None
            if part:
                return part

    def _begin_frame(self) -> bool:
        while (first := self._packed.read(1)) == b"\0":  # padding, as tar adds on a pipe
            pass
        if first:
            start = self._packed.seek(-1, io.SEEK_CUR)
            if self._position >= self._points[-1][0] + PACKED_BLOCK:
                self._points.append((self._position, start))
            self._decompressor = self._new_decompressor()
        return bool(first)

    def seek_points(self) -> bytes:
        return b"".join(POINT.pack(*point) for point in self._points)

    def longest_stretch(self) -> int:
        starts = [unpacked for unpacked, _ in self._points]
        return max(end - start for start, end in zip(starts, [*starts[1:], self._position]))  # noqa: B905

    def close(self) -> None:
        pass


def _spacing(size: int) -> int:
    return max(LEAST_SPACING, size // MOST_POINTS)


def _indexed(packed: Reader, size: int) -> Any:
    return indexed_gzip.IndexedGzipFile(
        fileobj=packed, spacing=_spacing(size), readbuf_size=64 << 10, buffer_size=1
    )


class _Gzip:
    def __init__(self, packed: Reader, size: int, points: bytes) -> None:
        self._file = _indexed(packed, size)
        if points:
            self._file.import_index(fileobj=io.BytesIO(points))

    def read_range(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        content: bytes = self._file.read(size)
        return content


class _GzipPass:
    """indexed_gzip cannot stream while it finds points, so it follows behind with the same blocks."""

    def __init__(self, read_packed: ReadRange, size: int) -> None:
        self._size = size
        self._blocks: queue.Queue[bytes] = queue.Queue(2)
        self._recent, self._recent_end = b"", 0
        self._has_ended = False
        self._file = gzip.GzipFile(fileobj=Reader(read_packed, size, self._pass_on))
        self._follower = Workers(1)
        self._points = self._follower.submit(self._follow)

    def read_range(self, start: int, size: int) -> bytes:
        return self._file.read(size)

    def _pass_on(self, start: int, block: bytes) -> None:
        self._blocks.put(block)

    def _read_behind(self, start: int, size: int) -> bytes:
        while self._recent_end < start + size and not self._has_ended:
            block = self._blocks.get()
            self._recent = self._recent[-2 * PACKED_BLOCK :] + block
            self._recent_end, self._has_ended = self._recent_end + len(block), not block
        at = start - self._recent_end + len(self._recent)
        return self._recent[at : at + size] if at >= 0 else b""

    def _follow(self) -> bytes:
        try:
            packed = Reader(self._read_behind, self._size, largest_block=PACKED_BLOCK)
            with _indexed(packed, self._size) as file:
                file.build_full_index()
                file.export_index(fileobj=(points := io.BytesIO()))
            return points.getvalue()
        finally:
            while not self._has_ended:
                self._has_ended = not self._blocks.get()

    def seek_points(self) -> bytes:
        self.close()
        return self._points.result()

    def longest_stretch(self) -> int:
        return _spacing(self._size)

    def close(self) -> None:
        if not self._file.closed:
            self._file.close()
            self._blocks.put(b"")
            self._follower.close()
