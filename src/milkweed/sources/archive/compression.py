"""Unpacks compressed streams: once through, for their seek points, and later from the nearest one."""

import bz2
import gzip
import io
import lzma
import queue
import struct
import sys
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import indexed_gzip

from milkweed.abi.layout import CHUNK_SIZE
from milkweed.base.threads import Workers
from milkweed.sources.archive.files import ArchiveError, Format
from milkweed.sources.archive.reader import Reader, ReadRange

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PACKED_BLOCK = 1 << 20
LEAST_SPACING, MOST_POINTS = 4 << 20, 4096  # each seek point of gzip's takes 32 KiB
# Each group costs some reading beyond its ends, and gzip's are cheapest if one read brings them.
SHORTEST_GROUP = 24 << 20
POINT = struct.Struct("<QQ")  # where a frame starts: unpacked, and packed
# bz2 and gzip raise OSError for damage, and inflate64 raises ValueError.
DAMAGE = (zlib.error, zstd.ZstdError, lzma.LZMAError, OSError, ValueError)
LONGEST_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # `zstd --long`


@contextmanager
def refusing_damage() -> Iterator[None]:
    """Turns the libraries' errors into ArchiveError."""
    try:
        yield
    except EOFError:
        raise ArchiveError("is truncated: its compressed stream has no end") from None
    except DAMAGE as error:
        raise ArchiveError(f"is damaged: {error}") from None


class _Deflate:
    """zlib's decompressor, with the interface of bz2's."""

    unused_data = b""  # a zip's member has only one frame

    def __init__(self, inflater: Any = None) -> None:
        self._inflater = inflater or zlib.decompressobj(-zlib.MAX_WBITS)
        self.needs_input, self.eof = True, False

    def decompress(self, given: bytes, most: int) -> bytes:
        part: bytes = self._inflater.decompress(self._inflater.unconsumed_tail + given, most)
        self.needs_input, self.eof = len(part) < most, self._inflater.eof
        return part

    def copy(self) -> "_Deflate":
        (twin := _Deflate(self._inflater.copy())).needs_input = self.needs_input
        return twin


class _Deflate64:
    """inflate64's decompressor, with the interface of bz2's."""

    unused_data, eof = b"", False
    BITE = 2048  # it cannot limit its output, which may be 30,000 times its input

    def __init__(self) -> None:
        import inflate64

        self._inflater, self._given, self._ready = inflate64.Inflater(), io.BytesIO(), io.BytesIO()
        self.needs_input = True

    def decompress(self, given: bytes, most: int) -> bytes:
        if given:
            self._given = io.BytesIO(given)
        while not (part := self._ready.read(most)) and (bite := self._given.read(self.BITE)):
            self._ready = io.BytesIO(self._inflater.inflate(bite))
        self.needs_input = not part
        return part


class _ZipLzma:
    """LZMA as a zip has it: after four bytes of its own, and without the size that .lzma has."""

    unused_data = b""

    def __init__(self) -> None:
        self._unpacker = lzma.LZMADecompressor(lzma.FORMAT_ALONE)
        self.needs_input, self.eof, self._has_begun = True, False, False

    def decompress(self, given: bytes, most: int) -> bytes:
        if not self._has_begun:
            given, self._has_begun = given[4:9] + b"\xff" * 8 + given[9:], True
        part = self._unpacker.decompress(given, most)
        self.needs_input, self.eof = self._unpacker.needs_input, self._unpacker.eof
        return part


def _zstd() -> Any:
    return zstd.ZstdDecompressor(options=LONGEST_WINDOW)


Method = Callable[[], Any]  # makes a decompressor with the interface of bz2's
BZIP2, XZ = bz2.BZ2Decompressor, lzma.LZMADecompressor
TAR_METHODS: dict[Format, Method] = {Format.ZSTD: _zstd, Format.BZIP2: BZIP2, Format.XZ: XZ}
ZIP_METHODS: dict[int, Method] = {
    8: _Deflate,
    9: _Deflate64,
    12: BZIP2,
    14: _ZipLzma,
    93: _zstd,
    95: XZ,
}
SQUASHFS_METHODS: dict[int, Method] = {1: zlib.decompressobj, 2: XZ, 4: XZ, 6: _zstd}
SQUASHFS_LZ4 = 5


def unpack_block(compressor: int, stored: bytes, most: int) -> bytes:
    """Returns one block of a SquashFS image. Raises one of DAMAGE."""
    if compressor == SQUASHFS_LZ4:
        import lz4.block

        try:
            return bytes(lz4.block.decompress(stored, most))
        except lz4.block.LZ4BlockError:
            raise ValueError("a block cannot be unpacked") from None
    if compressor not in SQUASHFS_METHODS:
        raise ValueError(f"its compressor, number {compressor}, is unknown")
    block: bytes = (unpacker := SQUASHFS_METHODS[compressor]()).decompress(stored, most + 1)
    if not unpacker.eof or len(block) > most:
        raise ValueError("a block has the wrong size")
    return block


class Pass(Protocol):
    """A reading of a whole stream, in order. It raises what `refusing_damage` catches."""

    def read_range(self, start: int, size: int) -> bytes: ...

    def seek_points(self) -> bytes:
        """Returns them as they are kept, once the end has been read."""

    def close(self) -> None: ...


class Stream(Protocol):
    """A stream that can be read anywhere, by one thread at a time."""

    def read_range(self, start: int, size: int) -> bytes: ...

    def group_starts(self) -> list[int]:
        """Returns the unpacked positions of the seek points at which groups begin."""


def begin_pass(kind: Format, read_packed: ReadRange, size: int) -> Pass:
    if kind == Format.GZIP:
        return _GzipPass(read_packed, size)
    return Frames(TAR_METHODS[kind], read_packed, size, block=CHUNK_SIZE)


def open_stream(kind: Format, read_packed: ReadRange, size: int, points: bytes) -> Stream:
    """Returns a compressed tar. Without the points, it finds them as it goes."""
    if kind == Format.GZIP:
        return _Gzip(Reader(read_packed, size, largest_block=PACKED_BLOCK), size, points)
    return Frames(TAR_METHODS[kind], read_packed, size, points)


class _Point(NamedTuple):
    unpacked: int
    packed: int
    state: _Deflate | None = None  # None at the start of a frame


class Frames:
    """A stream of independent frames. Their starts are its seek points, and only deflate has more."""

    def __init__(
        self,
        method: Method,
        packed: ReadRange,
        size: int,
        points: bytes = b"",
        block: int = PACKED_BLOCK,
    ) -> None:
        self._method, self._packed = method, Reader(packed, size, largest_block=block)
        self._points = [_Point(*each) for each in POINT.iter_unpack(points)] or [_Point(0, 0)]
        self._position = 0
        self._decompressor: Any = None  # there is none between frames

    def read_range(self, start: int, size: int) -> bytes:
        point = self._points[bisect_right(self._points, start, key=lambda each: each.unpacked) - 1]
        if not point.unpacked <= self._position <= start:
            self._position, self._decompressor = point.unpacked, point.state and point.state.copy()
            self._packed.seek(point.packed)
        try:
            while self._position < start and self._unpack(min(start - self._position, CHUNK_SIZE)):
                pass
            parts = []
            while size and (part := self._unpack(size)):
                parts.append(part)
                size -= len(part)
        except BaseException:
            self._position = sys.maxsize  # the next read must start afresh
            raise
        last = self._points[-1].unpacked
        if isinstance(self._decompressor, _Deflate) and self._position >= last + _spacing(
            16 * last
        ):
            self._points.append(
                _Point(self._position, self._packed.tell(), self._decompressor.copy())
            )
        return b"".join(parts)

    def _unpack(self, most: int) -> bytes:
        """Returns the next bytes, and nothing only at the end."""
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
        is_padded = self._packed.tell() > 0  # on a pipe, tar adds zeros after a frame
        while (first := self._packed.read(1)) == b"\0" and is_padded:
            pass
        if first:
            start = self._packed.seek(-1, io.SEEK_CUR)
            if self._position >= self._points[-1].unpacked + PACKED_BLOCK:
                self._points.append(_Point(self._position, start))
            self._decompressor = self._method()
        return bool(first)

    def seek_points(self) -> bytes:
        return b"".join(POINT.pack(point.unpacked, point.packed) for point in self._points)

    def group_starts(self) -> list[int]:
        return _far_apart([point.unpacked for point in self._points])

    def close(self) -> None:
        pass


def _far_apart(positions: list[int]) -> list[int]:
    chosen = [0]
    for position in positions:
        if position >= chosen[-1] + SHORTEST_GROUP:
            chosen.append(position)
    return chosen


def _spacing(size: int) -> int:
    return max(LEAST_SPACING, size // MOST_POINTS)


def _indexed(packed: Reader, size: int) -> Any:
    return indexed_gzip.IndexedGzipFile(
        fileobj=packed, spacing=_spacing(size), readbuf_size=64 << 10, buffer_size=1
    )


class _Gzip:
    """indexed_gzip begins each read at a seek point. So a read goes on to the next point, and leaves
    the surplus for the read after it; but not in the next group, which another node may read."""

    def __init__(self, packed: Reader, size: int, points: bytes) -> None:
        self._file = _indexed(packed, size)
        if points:
            self._file.import_index(fileobj=io.BytesIO(points))
        self._points = [int(unpacked) for unpacked, _ in self._file.seek_points()]
        self._groups = _far_apart(self._points)
        self._end, self._surplus = 0, b""

    def read_range(self, start: int, size: int) -> bytes:
        end, ready = start + size, memoryview(self._surplus)
        ready = (
            ready[start - self._end + len(ready) :]
            if 0 < self._end - start <= len(ready)
            else ready[:0]
        )
        if len(ready) >= size:
            return bytes(ready[:size])
        after = bisect_right(self._points, end - 1)
        is_in_one_group = bisect_right(self._groups, start) == bisect_right(self._groups, end - 1)
        self._file.seek(at := start + len(ready))
        stop = self._points[after] if is_in_one_group and after < len(self._points) else end
        content: bytes = bytes(ready) + self._file.read(stop - at)
        self._end, self._surplus = start + len(content), content[size:]
        return content[:size]

    def group_starts(self) -> list[int]:
        return self._groups


class _GzipPass:
    """A pass by gzip. indexed_gzip cannot stream while it finds points, so it gets the same blocks."""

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

    def close(self) -> None:
        if not self._file.closed:
            self._file.close()
            self._blocks.put(b"")
            self._follower.close()
