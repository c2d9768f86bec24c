"""Lists and reads the members of a dataset's archives, as one tree."""

import os
import stat
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from pathlib import Path

from milkweed.abi import pump
from milkweed.abi.layout import CHUNK_SIZE, SMALL_FILE
from milkweed.abi.session import digest
from milkweed.abi.settings import Dataset
from milkweed.abi.transfer_errors import SourceError, TransferError
from milkweed.base.files import write_fully
from milkweed.base.threads import Workers
from milkweed.errors import CannotCacheError
from milkweed.sources.archive.files import (
    ArchiveError,
    Format,
    as_failure,
    content_tag_of,
    files_at,
    tag_of,
)
from milkweed.sources.archive.index import Index, KeptIndexes, section_size
from milkweed.sources.archive.members import COMPRESSED_TARS, Members, Place
from milkweed.sources.archive.shared_indexing import SharedIndexing
from milkweed.sources.archive.split import JoinedFiles
from milkweed.sources.archive.spool import Spool
from milkweed.sources.archive.squashfs import Layout
from milkweed.sources.filters import Filter
from milkweed.sources.interface import File, Files, Group, Identity, Surroundings, order_prefix
from milkweed.sources.tree import Tree
from milkweed.sources.virtual import Member, VirtualListing, plain_name

PARALLEL = 16
BLOCKS_IN_A_GROUP = 16  # of an image; the fragment at each end of a group is read twice


class _CountedFiles(JoinedFiles):
    def __init__(self, files: Files, count: Callable[[int], None]) -> None:
        super().__init__(files)
        self._count = count

    def read(self, file: File, start: int, size: int) -> bytes:
        content = super().read(file, start, size)
        self._count(size)
        return content


class ArchiveSource:
    is_virtual = True

    def __init__(self, dataset: Dataset, surroundings: Surroundings) -> None:
        self._url, self._root = dataset.name, os.path.realpath(os.fsencode(dataset.path))
        self._files = files = _CountedFiles(files_at(self._url), surroundings.count_read)
        kept = KeptIndexes(surroundings.kept_catalogs, self._url)
        self._spool = Spool(surroundings.open_spool)
        self._indexing = SharedIndexing(files, kept, self._spool, order_prefix(self._url))
        self._members = Members(files, kept, self._spool)
        self._workers = Workers(PARALLEL)
        self.help = self._indexing.help

    def list(self, tree: Tree, chosen: Filter, off_limits: Sequence[Path]) -> Sequence[str]:
        files, warnings = self._archives(), []
        listing = VirtualListing(tree, self._root, self._url)
        for file, index in zip(files, self._indexing.indexes(files, tree), strict=True):
            listing.add(_members_of(file, index, tree))
            warnings += [f"{file.name} {warning}" for warning in index.warnings]
            index.rows.clear()
        if left_out := listing.finish(chosen):
            warnings.append(
                f"{self._url}: left out {len(left_out):,} of its members, such as {min(left_out)!r}, "
                "which lead outside or nowhere, are devices or pipes, or have a directory's name "
                "or too long a one"
            )
        if replaced := listing.replaced:
            warnings.append(
                f"{self._url}: {len(replaced):,} of its members, such as {min(replaced)!r}, "
                "give way to a later one of the same name"
            )
        if links := listing.outward_links:
            warnings.append(
                f"{self._url}: {len(links):,} of its links, such as {min(links)!r}, point outside "
                "it, and so lead nowhere: pack it with `tar --dereference`"
            )
        if cause := self._indexing.why_not_kept:
            warnings.append(
                f"cannot keep the index of {self._url} ({cause}), so the next job makes it again: "
                "give --pool"
            )
        return warnings

    def _archives(self) -> Sequence[File]:
        def describe(name: str) -> File:
            try:
                return self._files.describe(name)
            except TransferError as error:
                raise as_failure(name, error) from None

        if not (names := self._files.names()):
            raise CannotCacheError(f"{self._url} matches no file")
        with closing(Workers(PARALLEL)) as workers:
            files = workers.map(describe, names)
        later_parts = {part.name for file in files for part in self._files.parts(file)[1:]}
        return [file for file in files if file.name not in later_parts]

    def fingerprint(self) -> str:
        return digest(*map(tag_of, self._archives()))

    def identify(self, path: bytes) -> Identity | None:
        return None  # only the index could tell

    def is_current(self, file: Identity) -> bool:
        with suppress(TransferError):
            return not stat.S_ISREG(file.mode) or bool(self._members.archive(_place(file)))
        return False

    def read(
        self,
        file: Identity,
        start: int,
        size: int,
        to: int,
        at: int = 0,
        on_ends: Callable[[], None] | None = None,
    ) -> int:
        place = _place(file)

        def copy(part: range) -> None:
            done = part.start
            for block in self._members.blocks(place, file.size, start + done, len(part)):
                write_fully(to, block, at + done)
                done += len(block)

        try:
            if place.kind == Format.TAR and size > CHUNK_SIZE:
                parts = (range(size)[done:][:CHUNK_SIZE] for done in range(0, size, CHUNK_SIZE))
                self._workers.map(copy, parts)
            else:
                copy(range(size))
        except ArchiveError as error:
            name = os.fsdecode(file.path[len(self._root) + 1 :])
            raise SourceError(f"{self._members.archive(place).name} {error} ({name})") from None
        return pump.checksum_of_file(to, size, at)

    def archive_of(self, file: Identity) -> Sequence[str]:
        if not self._url.startswith("/"):
            return ()
        return [part.name for part in self._files.parts(self._members.archive(_place(file)))]

    def together(self, first: Identity, last: Identity) -> AbstractContextManager[None]:
        return self._members.together(_place(first).through(_place(last)))

    def group_of(self, file: Identity, chunk_start: int | None) -> Group | None:
        place = _place(file)
        if place.kind in COMPRESSED_TARS:  # each read begins at a seek point
            with suppress(ArchiveError, TransferError):
                group = self._members.group_around(place, _position(place, chunk_start))
                return partial(_lies_in, place.tag, group)
        elif place.kind == Format.ZIP and chunk_start is not None:  # its checksum needs all of it
            return lambda other, _: other.version == file.version
        elif place.kind == Format.SQUASHFS and file.size < SMALL_FILE:  # neighbours share blocks
            size = BLOCKS_IN_A_GROUP << Layout.parse(place.detail).block_log
            start = place.start - place.start % size
            return lambda other, _: (
                other.size < SMALL_FILE
                and _lies_in(place.tag, range(start, start + size), other, None)
            )
        return None

    def has_spooled(self) -> bool:
        return bool(self._spool)

    def is_spooled(self, first: Identity, last: Identity) -> bool:
        place = _place(first).through(_place(last))
        return self._spool.has(place.tag, place.start, place.length)

    def drop_spooled(self, before: Identity | None) -> None:
        if before:
            self._spool.drop_before(_place(before).tag, _place(before).start)
        else:
            self._spool.close()


def _place(file: Identity) -> Place:
    return Place.parse(file.version)


def _position(place: Place, chunk_start: int | None) -> int:
    return place.start + min(chunk_start or 0, place.length)  # a sparse member stores less


def _lies_in(tag: bytes, group: range, file: Identity, chunk_start: int | None) -> bool:
    return (place := _place(file)).tag == tag and _position(place, chunk_start) in group


def _members_of(file: File, index: Index, tree: Tree) -> Iterator[Member]:
    tag, content_tag, section = tag_of(file), content_tag_of(file), section_size(file)
    files = [row for row in index.rows if stat.S_ISREG(row.mode)]
    links = Counter((row.start, row.detail) for row in files)  # hard links have both in common
    first_section = tree.number_sections(max(links, default=[0])[0] // section + 1)
    for row in index.rows:
        name = plain_name(row.name)
        if stat.S_ISDIR(row.mode):
            if name:
                yield Member(name + b"/", 0, row.modified, b"")
        elif stat.S_ISREG(row.mode):
            version = bytes(Place(tag, index.kind, row.start, row.length, row.detail, content_tag))
            order = first_section + row.start // section << 32 | row.start % section
            mode = row.mode | stat.S_IRUSR
            yield Member(
                name, row.size, row.modified, version, mode, order, links[row.start, row.detail]
            )
        else:
            yield Member(name, len(row.detail), row.modified, row.detail, row.mode)
