"""A folder holds some or all of one directory's entries, as arrays."""

import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milkweed.abi.layout import Entry, Flag

ENTRY = np.dtype(Entry)
Entries = NDArray[Any]
Indices = NDArray[np.intp]
FILE_TYPE = 0o170000


def known_as(entries: Entries, file_type: int) -> NDArray[np.bool_]:
    known = entries["flags"] & Flag.KNOWN != 0
    return np.asarray(known & (entries["mode"] & FILE_TYPE == file_type))


@dataclass
class Folder:
    names: bytes  # each ends in NUL
    entries: Entries  # `name_at` counts from the start of `names`
    # This has each link's target, and each virtual file's version, by its index.
    targets: dict[int, bytes] = field(default_factory=dict)
    # A member of an archive has its section's number here, and below that 32 bits for its place in
    # the section. Units follow this order rather than the names'.
    order: NDArray[np.int64] | None = None

    @classmethod
    def of_names(cls, names: bytes) -> "Folder":
        ends = np.flatnonzero(np.frombuffer(names, np.uint8) == 0)
        entries = np.zeros(len(ends), ENTRY)
        entries["name_at"][1:] = ends[:-1] + 1
        entries["name_length"] = ends - entries["name_at"]
        return cls(names, entries)

    @classmethod
    def of_rows(cls, names: Iterable[bytes], entries: Entries) -> "Folder":
        """Takes over entries that other folders had."""
        folder = cls.of_names(b"".join(name + b"\0" for name in names))
        entries["name_at"] = folder.entries["name_at"]
        return cls(folder.names, entries)

    def copy(self) -> "Folder":
        return Folder(self.names, self.entries.copy(), dict(self.targets), self.order)

    def without_files(self) -> "Folder":
        """Returns the entries through which a scan may yet go on, and those that it has left out."""
        rows = np.flatnonzero(~known_as(self.entries, stat.S_IFREG)).tolist()
        rest = Folder.of_rows([self.name(row) for row in rows], self.entries[rows])
        rest.targets = {at: self.targets[row] for at, row in enumerate(rows) if row in self.targets}
        return rest

    def name(self, index: int) -> bytes:
        start = int(self.entries["name_at"][index])
        return self.names[start : self.names.index(0, start)]

    def all_names(self) -> list[bytes]:
        return self.names.split(b"\0")[:-1]
