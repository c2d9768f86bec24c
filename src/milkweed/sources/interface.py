"""Every kind of source lists, identifies and reads files, through these interfaces."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from milkweed.sources.filters import Filter

if TYPE_CHECKING:
    from milkweed.sources.tree import Tree

KEPT_ENDING = "-catalogs"  # names the directory of what is kept for later jobs
END_SIZE = 1 << 20  # at each end of a file, where formats keep their headers and indexes


class Identity(NamedTuple):
    """One version of one file."""

    path: bytes  # as programs see it, without links
    size: int
    mode: int
    ino: int  # 0 if it is not known
    mtime: int  # in nanoseconds
    ctime: int
    version: bytes = b""  # whatever else the source needs to find these very bytes, such as an ETag


# Says whether a file, or its chunk that starts at the given offset, belongs to one group.
Group = Callable[[Identity, int | None], bool]


class Source(Protocol):
    """The place where a dataset lives. The agent calls it from many threads at once."""

    # False if programs can open the files themselves, and so have a descriptor to fall back on.
    is_virtual: bool

    def list(self, tree: "Tree", chosen: Filter, off_limits: Sequence[Path]) -> Sequence[str]:
        """Adds the files to the tree, and returns warnings for the user.

        Raises CannotCacheError rather than give a smaller dataset.
        """

    def identify(self, path: bytes) -> Identity | None:
        """Returns what is there now; or None if there is nothing, or if that cannot be told."""

    def read(
        self,
        file: Identity,
        start: int,
        size: int,
        to: int,
        at: int = 0,
        on_ends: Callable[[], None] | None = None,
    ) -> int:
        """Writes a range of that version into a descriptor at an offset, and returns its checksum.

        It may write the first and the last END_SIZE bytes before the rest, and then call `on_ends`.
        Raises TransferError if the source fails or has changed, and OSError if the writing does.
        """


class PackedSource(Source, Protocol):
    """A source whose files lie side by side in archives, in the order that its listing gives them.

    It counts its own reads, since they differ from the sizes of its files.
    """

    def fingerprint(self) -> str:
        """Returns a text that differs whenever any of the dataset does."""

    def is_current(self, file: Identity) -> bool:
        """Returns whether that version can still be read. `identify` cannot tell for such a source."""

    def archive_of(self, file: Identity) -> Sequence[str]:
        """Returns the paths of the parts of its archive, or none in a bucket. Raises TransferError."""

    def together(self, first: Identity, last: Identity) -> AbstractContextManager[None]:
        """Returns a context in which a read of any file from the first to the last brings them all."""

    def group_of(self, file: Identity, chunk_start: int | None) -> Group | None:
        """Returns the group of a file or a chunk, if it has one.

        A group is a run of neighbours that cost far less if one node reads them all, in order.
        """

    def help(self, order: bytes) -> bytes | None:
        """Returns the answer to an order from another node's listing, which `order_prefix` began."""

    def has_spooled(self) -> bool:
        """Returns whether the listing has left any content on this node."""

    def is_spooled(self, first: Identity, last: Identity) -> bool: ...

    def drop_spooled(self, before: Identity | None) -> None:
        """Frees what the spool has before that file, or with None all of it."""


def order_prefix(url: str) -> bytes:
    return b"@" + os.fsencode(url) + b"\0"


class Surroundings(NamedTuple):
    """The things of its node that a packed source may use."""

    kept_catalogs: Path | None = None
    count_read: Callable[[int], None] = lambda size: None
    # This returns a nameless file on a disk, and the room that it may take.
    open_spool: Callable[[], tuple[int, int] | None] = lambda: None


class File(NamedTuple):
    """One version of an archive."""

    name: str  # a path or a URL
    size: int
    modified: int  # whole seconds since the epoch
    version: str  # differs after any change, so it says what later jobs may use again
    content_version: str  # stays after a change of mode or access time, which must end no job


class Files(Protocol):
    """The files that one pattern matches. The last two methods raise TransferError."""

    def names(self) -> list[str]:
        """Returns their names, sorted."""

    def describe(self, name: str) -> File: ...
    def read(self, file: File, start: int, size: int) -> bytes: ...
