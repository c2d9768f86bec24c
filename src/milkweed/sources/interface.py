"""What every kind of source does: it lists, identifies and reads."""

import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from milkweed.sources.filters import Filter

if TYPE_CHECKING:
    from milkweed.sources.tree import Tree

KEPT_TOPIC = "-catalogs"  # names the directory of what is kept for later jobs
EDGE = 1 << 20  # at each end of a file, where formats keep their headers and indexes


class Identity(NamedTuple):
    """One version of one file."""

    path: bytes  # as programs see it, without links
    size: int
    mode: int
    ino: int  # 0 if it is not known
    mtime: int  # in nanoseconds
    ctime: int
    version: bytes = b""  # whatever else the source needs to find these very bytes, such as an ETag


class Source(Protocol):
    """Lives in the agent, and is called from many threads at once."""

    # False if programs can open the files themselves, and so have a descriptor to fall back on.
    is_virtual: bool

    def list(self, tree: "Tree", chosen: Filter, off_limits: Sequence[Path]) -> Sequence[str]:
        """Add the files to the tree, and return warnings for the user.

        Raises CannotCacheError rather than give a smaller dataset.
        """

    def identify(self, path: bytes) -> Identity | None:
        """What is there now; None if there is nothing, or if it cannot be told."""

    def read(
        self,
        file: Identity,
        start: int,
        size: int,
        to: int,
        at: int = 0,
        on_edges: Callable[[], None] | None = None,
    ) -> int:
        """Write a range of that version into a descriptor at an offset, and return its checksum.

        It may write the first and the last EDGE bytes before the rest, and then call `on_edges`.
        Raises TransferError if the source fails or has changed, and OSError if the writing does.
        """


class PackedSource(Source, Protocol):
    """Its files lie side by side in a few large ones, in the order that its listing gives them.

    It counts its own reads, since they differ from the sizes of its files.
    """

    def fingerprint(self) -> str:
        """Differs whenever any of the dataset does."""

    def is_current(self, file: Identity) -> bool:
        """In the place of `identify`."""

    def archive_of(self, file: Identity) -> str | None:
        """The path of the large file that holds it, if not in a bucket. Raises TransferError."""

    def together(self, first: Identity, last: Identity) -> AbstractContextManager[None]:
        """Meanwhile, a read of any file from the first to the last brings them all."""

    def group_of(self, file: Identity) -> Hashable | None:
        """If its unit costs far more by itself than together with the others of this group."""

    def help(self, order: bytes) -> bytes | None:
        """Another node's listing, which has put `order_prefix` before its order."""

    def has_spooled(self) -> bool:
        """Whether the listing has left any content on this node."""

    def is_spooled(self, first: Identity, last: Identity) -> bool: ...

    def drop_spooled(self, before: Identity | None) -> None:
        """With None, all of it."""


def order_prefix(url: str) -> bytes:
    return b"@" + os.fsencode(url) + b"\0"


class Surroundings(NamedTuple):
    """What a packed source may use of its node."""

    kept_catalogs: Path | None = None
    count_read: Callable[[int], None] = lambda size: None
    # A nameless file on a disk, and the room that it may take.
    open_spool: Callable[[], tuple[int, int] | None] = lambda: None


class File(NamedTuple):
    """One version of an archive."""

    name: str  # a path or a URL
    size: int
    modified: int  # whole seconds since the epoch
    version: str


class Files(Protocol):
    """Those that one pattern matches. The last two methods raise TransferError."""

    def names(self) -> list[str]:
        """Sorted."""

    def describe(self, name: str) -> File: ...
    def read(self, file: File, start: int, size: int) -> bytes: ...
