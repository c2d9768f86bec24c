"""What every kind of source does: it lists, identifies and reads."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from milkweed.sources.filters import Filter

if TYPE_CHECKING:
    from milkweed.sources.tree import Tree

# Matches a relative path that cannot be shown as it is: a control character, or "", "." or "..".
NO_PATH = re.compile(rb"[\x00-\x1f\x7f]|(?:^|/)\.{0,2}/|(?:^|/)\.\.?\Z")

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
