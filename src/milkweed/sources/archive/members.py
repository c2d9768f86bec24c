"""Reads members, knowing only what the catalog says of each."""

import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from milkweed.abi.layout import CHUNK_SIZE, Status
from milkweed.abi.transfer_errors import SourceError, TransferError
from milkweed.base.threads import KeyedLock
from milkweed.errors import CannotCacheError
from milkweed.sources.archive import compression
from milkweed.sources.archive.files import ArchiveError, Format, content_tag_of, short_hash, tag_of
from milkweed.sources.archive.index import SPARSE, KeptIndexes
from milkweed.sources.archive.reader import NearestFirst, ReadRange
from milkweed.sources.archive.spool import Spool
from milkweed.sources.archive.squashfs import Image, Layout
from milkweed.sources.archive.tar import SparseMember
from milkweed.sources.archive.zip import OVERLAP, Packing, ZipMember
from milkweed.sources.interface import File, Files

OPEN_AT_ONCE = 16  # of compressed tars, of images, and of members that are read in chunks
MOST_SPANS, LONGEST_SPAN = 8, 48 << 20
COMPRESSED_TARS = (Format.GZIP, Format.ZSTD, Format.BZIP2, Format.XZ)


class Place(NamedTuple):
    """Where a member lies. As bytes, this is its version in the catalog."""

    tag: bytes  # of its archive
    kind: bytes  # a Format
    start: int
    length: int
    detail: bytes
    content_tag: bytes

    def __bytes__(self) -> bytes:
        return b"%s %s %x %x %s\n%s" % self

    @classmethod
    def parse(cls, version: bytes) -> "Place":
        where, _, content_tag = version.partition(b"\n")
        tag, kind, start, length, detail = where.split(b" ")
        return cls(tag, kind, int(start, 16), int(length, 16), detail, content_tag)

    def through(self, last: "Place") -> "Place":
        return self._replace(length=last.start + last.length - self.start, detail=b"")

    @property
    def of_archive(self) -> "Place":
        """Returns the place that all members of its archive have in common."""
        return Place(self.tag, self.kind, 0, 0, b"", self.content_tag)


class _Span:
    """Adjacent members that are being read one after the other. The first read brings them all."""

    def __init__(self) -> None:
        self.users, self.lock = 0, threading.Lock()
        self.content: bytes | None = None


class Members:
    def __init__(self, files: Files, kept: KeptIndexes, spool: Spool) -> None:
        self._files, self._kept, self._spool = files, kept, spool
        self._found: dict[bytes, File] = {}
        self._spans: dict[Place, _Span] = {}
        self._span_turns, self._lock = threading.Semaphore(MOST_SPANS), threading.Lock()
        self._opening = KeyedLock()
        self._stream = lru_cache(OPEN_AT_ONCE)(self._open_stream)
        self._image = lru_cache(OPEN_AT_ONCE)(self._open_image)
        self._shared_member = lru_cache(OPEN_AT_ONCE)(lambda *it: NearestFirst(self._member(*it)))

    @cached_property
    def _names(self) -> dict[bytes, str]:
        try:
            return {short_hash(name): name for name in self._files.names()}
        except CannotCacheError as error:  # a bucket's listing has failed
            raise SourceError(str(error)) from None

    def archive(self, place: Place) -> File:
        """Returns the archive that has a member. Raises TransferError if its content has changed."""
        if (tag := place.tag) not in self._found:
            name = self._names.get(tag[: len(tag) // 2])
            file = self._files.describe(name) if name else None
            if not file or (tag_of(file) != tag and content_tag_of(file) != place.content_tag):
                raise TransferError(Status.CHANGED)
            self._found[tag] = file
        return self._found[tag]

    def group_around(self, place: Place, position: int) -> range:
        """Returns the part of a compressed tar, between two seek points, that has a position."""
        with compression.refusing_damage(), self._opening(archive := place.of_archive):
            starts = self._stream(archive)[1]
        index = bisect_right(starts, position)
        return range(starts[index - 1], starts[index])

    @contextmanager
    def together(self, place: Place) -> Iterator[None]:
        if place.length > LONGEST_SPAN:
            yield
            return
        with self._lock:
            span = self._spans.setdefault(place, _Span())
            span.users += 1
        try:
            yield
        finally:
            with self._lock:
                span.users -= 1
                if is_last := not span.users:
                    del self._spans[place]
            if is_last:
                with span.lock:
                    if span.content is not None:
                        self._span_turns.release()

    def blocks(self, place: Place, whole: int, start: int, size: int) -> Iterator[bytes]:
        """Yields a range of a member that has `whole` bytes. Raises ArchiveError or TransferError."""
        if size < whole and (place.kind == Format.ZIP or place.detail == SPARSE):
            with self._opening(place):  # these remember how far they have been read
                member: ReadRange = self._shared_member(place, whole)
        else:
            member = self._member(place, whole)
        for done in range(0, size, CHUNK_SIZE):
            yield member(start + done, min(CHUNK_SIZE, size - done))

    def _member(self, place: Place, whole: int) -> ReadRange:
        if place.kind == Format.SQUASHFS:
            image = self._image(place.of_archive)
            return partial(image.read_file, place.start, Layout.parse(place.detail), whole)
        # One request brings a small member and its header.
        content = self._read(place, 0, place.length) if place.length <= CHUNK_SIZE else None

        def stored(start: int, size: int) -> bytes:
            if start + size > place.length:
                raise ArchiveError(OVERLAP)
            return (
                self._read(place, start, size) if content is None else content[start : start + size]
            )

        if place.kind == Format.ZIP:
            return ZipMember(stored, Packing.parse(place.detail), whole).read_range
        return SparseMember(stored, place.length).read_range if place.detail == SPARSE else stored

    def _read(self, place: Place, start: int, size: int) -> bytes:
        """Returns bytes of the archive, counted from the start of a place."""
        for whole, span in self._spans.copy().items():
            at = place.start + start - whole.start
            if whole.tag == place.tag and 0 <= at <= whole.length - size and size:
                with span.lock:
                    if span.content is None and span.users:
                        span.content = self._load_span(whole)
                    if span.content is not None:
                        return span.content[at : at + size]
        return self._read_alone(place, place.start + start, size)

    def _load_span(self, place: Place) -> bytes:
        self._span_turns.acquire()
        try:
            return self._read_alone(place, place.start, place.length)
        except BaseException:
            self._span_turns.release()
            raise

    def _read_alone(self, place: Place, start: int, size: int) -> bytes:
        if (content := self._spool.read(place.tag, start, size) if size else b"") is not None:
            return content
        if place.kind not in COMPRESSED_TARS:
            return self._files.read(self.archive(place), start, size)
        try:
            with compression.refusing_damage():
                with self._opening(archive := place.of_archive):
                    read_range = self._stream(archive)[0]
                content = read_range(start, size)
        except ArchiveError:
            self._stream.cache_clear()
            # indexed_gzip hides our own errors. If the fault is the source's, this raises it again.
            self._files.read(self.archive(place), 0, 1)
            raise
        if len(content) < size:
            raise ArchiveError("is damaged: a member is shorter than it says")
        return content

    def _open_stream(self, place: Place) -> tuple[ReadRange, list[int]]:
        """Returns a compressed tar's reader, and the positions that bound its groups."""
        file = self.archive(place)
        packed, points = partial(self._files.read, file), self._kept.seek_points(file, place.tag)
        stream = compression.open_stream(Format(place.kind), packed, file.size, points)
        return NearestFirst(stream.read_range), [*stream.group_starts(), 1 << 63]

    def _open_image(self, place: Place) -> Image:
        return Image(partial(self._read, place), self.archive(place).size)
