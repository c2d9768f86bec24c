"""Reads members, knowing only what the catalog says of each."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from milkweed.abi.layout import CHUNK_SIZE, Status
from milkweed.abi.transfer_errors import SourceError, TransferError
from milkweed.base.threads import KeyedLock
from milkweed.errors import CannotCacheError
from milkweed.sources.archive import compression, tar
from milkweed.sources.archive.files import ArchiveError, Format, short_hash, tag_of
from milkweed.sources.archive.index import KeptIndexes
from milkweed.sources.archive.reader import Reader, ReadRange
from milkweed.sources.archive.spool import Spool
from milkweed.sources.archive.zip import Packing, as_gzip, content_start, unpack
from milkweed.sources.interface import File, Files

OPEN_STREAMS = 16
MOST_SPANS, LONGEST_SPAN = 8, 48 << 20


class Place(NamedTuple):
    """A member's version in the catalog."""

    tag: bytes  # of its archive
    kind: bytes  # a Format
    start: int
    length: int
    detail: bytes

    def __bytes__(self) -> bytes:
        return b"%s %s %x %x %s" % self

    @classmethod
    def parse(cls, version: bytes) -> "Place":
        tag, kind, start, length, detail = version.split(b" ")
        return cls(tag, kind, int(start, 16), int(length, 16), detail)

    def through(self, last: "Place") -> "Place":
        return self._replace(length=last.start + last.length - self.start, detail=b"")


class _Span:
    """Neighbours that are being read one after the other. The first read brings them all."""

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
        self._stream = lru_cache(OPEN_STREAMS)(self._open_stream)

    @cached_property
    def _names(self) -> dict[bytes, str]:
        try:
            return {short_hash(name): name for name in self._files.names()}
        except CannotCacheError as error:  # a bucket's listing has failed
            raise SourceError(str(error)) from None

    def archive(self, tag: bytes) -> File:
        """Raises TransferError if that version is not to be found."""
        if tag not in self._found:
            name = self._names.get(tag[: len(tag) // 2])
            if not name or tag_of(file := self._files.describe(name)) != tag:
                raise TransferError(Status.CHANGED)
            self._found[tag] = file
        return self._found[tag]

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
        """A range of a member of that size. Raises ArchiveError or TransferError."""
        member = self._reader_of(place)
        if place.kind == Format.ZIP:
            packing = Packing.parse(place.detail)
            if size == whole:
                yield from unpack(member, packing, whole)
                return
            if packing.is_deflated:
                member = partial(self._read_stream, place, whole)
            else:
                start += content_start(member)
        elif place.detail == tar.SPARSE:
            member = partial(_read_sparse, member, place.length)
        for done in range(0, size, CHUNK_SIZE):
            yield member(start + done, min(CHUNK_SIZE, size - done))

    def _reader_of(self, place: Place) -> ReadRange:
        content = self._from_a_span(place)
        if content is None and place.length <= CHUNK_SIZE:
            content = self._read(place, 0, place.length)  # a header and its member in one request

        def read_range(start: int, size: int) -> bytes:
            if start + size > place.length:
                raise ArchiveError("is damaged: its members overlap")
            return (
                self._read(place, start, size) if content is None else content[start : start + size]
            )

        return read_range

    def _from_a_span(self, place: Place) -> bytes | None:
        for whole, span in self._spans.copy().items():
            at = place.start - whole.start
            if whole.tag == place.tag and 0 <= at <= whole.length - place.length:
                with span.lock:
                    if span.content is None and span.users:
                        span.content = self._load_span(whole)
                    return span.content and span.content[at : at + place.length]
        return None

    def _load_span(self, place: Place) -> bytes:
        self._span_turns.acquire()
        try:
            return self._read(place, 0, place.length)
        except BaseException:
            self._span_turns.release()
            raise

    def _read(self, place: Place, start: int, size: int) -> bytes:
        start += place.start
        if (content := self._spool.read(place.tag, start, size) if size else b"") is not None:
            return content
        if place.kind in (Format.TAR, Format.ZIP):
            return self._files.read(self.archive(place.tag), start, size)
        return self._read_stream(Place(place.tag, place.kind, 0, 0, b""), 0, start, size)

    def _read_stream(self, place: Place, whole: int, start: int, size: int) -> bytes:
        """Of a compressed tar, or of one large member of a zip."""
        try:
            with self._opening(place):
                read_range = self._stream(place, whole)
            content = read_range(start, size)
        except (*compression.DAMAGE, EOFError) as error:
            self._stream.cache_clear()
            self._files.read(self.archive(place.tag), 0, 1)  # raises if the fault is the source's
            raise ArchiveError(f"is damaged: {error}") from None
        if len(content) < size:
            raise ArchiveError("is damaged: a member is shorter than it says")
        return content

    def _open_stream(self, place: Place, whole: int) -> ReadRange:
        if place.kind == Format.ZIP:
            packed, size = as_gzip(self._reader_of(place), Packing.parse(place.detail), whole)
            return compression.open_at_random(Format.GZIP, packed, size, b"")
        file = self.archive(place.tag)
        packed, points = partial(self._files.read, file), self._kept.seek_points(file)
        return compression.open_at_random(Format(place.kind), packed, file.size, points)


def _read_sparse(member: ReadRange, length: int, start: int, size: int) -> bytes:
    return tar.read_sparse(Reader(member, length, largest_block=64 << 10), start, size)
