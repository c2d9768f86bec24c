"""The copies that an earlier job left in this job's directory, until the catalog comes to name them.

Each one's seal or checksum is tested at its first use. Those that nothing claims give way for room,
and are deleted once the datasets have been listed.
"""

import os
import random
import time
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milkweed.abi.layout import STORE_FORMAT, Mark
from milkweed.catalog import Catalog
from milkweed.store.directory import SUBDIRECTORIES, StoreDirectory
from milkweed.store.ledger import LedgerReader, Records, find_in, rewrite_ledger, versions_of

MOST_LOOKS = 50_000  # At a job's end, at most this many old copies are checked for their last use.


class Claimed(NamedTuple):
    pieces: NDArray[np.intp]
    checksums: NDArray[np.uint64]
    have_files: NDArray[np.bool_]  # the others are chunks inside a whole copy, or inside its draft


class Leftovers:
    """An earlier job's copies. Only one thread at a time may use it."""

    def __init__(self, directory: StoreDirectory) -> None:
        self._directory = directory
        voucher, reader = directory.take_voucher(), LedgerReader(directory)
        records = reader.news()
        self._drafts: set[str] = set()
        self._size = voucher.size if voucher else None
        paths, is_whole = records["name"]["path"], records["part"] == 0
        if voucher and not reader.damaged:
            has_file = is_whole if is_whole.all() else is_whole | ~np.isin(paths, paths[is_whole])
        else:
            has_file, self._size = self._delete_strays(records), None
            hosts = [
                *paths[has_file & is_whole].tolist(),
                *(int(n[2:18], 16) for n in self._drafts),
            ]
            kept = has_file | (~is_whole & np.isin(paths, np.array(hosts, np.uint64)))
            records, has_file = records[kept], has_file[kept]
            rewrite_ledger(directory, records)
        self._paths, self._versions, self._checksums = (
            np.ascontiguousarray(each)
            for each in (records["name"]["path"], records["name"]["version"], records["checksum"])
        )
        self._has_file, self._is_left = has_file, np.ones(len(records), bool)
        self.has_deleted = False

    def _delete_strays(self, records: Records) -> NDArray[np.bool_]:
        """Deletes the files that have no record. Returns which records have a file."""
        versions = np.ascontiguousarray(records["name"]["version"])
        chunked = set(records["name"]["path"][records["part"] != 0].tolist())
        has_file = np.zeros(len(versions), bool)
        for subdirectory in SUBDIRECTORIES:
            names = self._directory.names_in(subdirectory)
            found = np.array([int(n[16:32], 16) if len(n) == 32 else 0 for n in names], np.uint64)
            known, places = find_in(versions, found)
            has_file[places] = True
            for index in np.setdiff1d(np.arange(len(names)), known, assume_unique=True).tolist():
                if (name := names[index]).endswith(".part") and int(name[:16], 16) in chunked:
                    self._drafts.add(f"{subdirectory}/{name}")
                else:
                    self._directory.unlink(f"{subdirectory}/{name}")
        return has_file

    @property
    def has_drafts(self) -> bool:
        return bool(self._drafts)

    def claim(self, catalog: Catalog, pieces: range) -> Claimed:
        found, places = find_in(self._versions, versions_of(catalog, pieces, STORE_FORMAT))
        found += pieces.start
        is_current = catalog.marks[catalog.pieces["entry"][found]] & Mark.DISPLACED == 0
        is_ours = self._is_left[places] & is_current & (catalog.copy_tiers[found] == 0)
        found, places = found[is_ours], places[is_ours]
        self._is_left[places] = False
        return Claimed(found, self._checksums[places], self._has_file[places])

    def claim_draft(self, name: str) -> bool:
        if name not in self._drafts:
            return False
        self._drafts.remove(name)
        self.count_as_claimed(self._size_of(name))
        return True

    def count_as_claimed(self, cost: int) -> None:
        if self._size is not None:
            self._size = max(self._size - cost, 0)

    @property
    def known_size(self) -> int | None:
        return self._size if self._files() or self._drafts else 0

    @property
    def size(self) -> int:
        """Returns the room that they take. Without a voucher, the first call looks at each."""
        if self._size is None:
            self._size = sum(map(self._size_of, [*self._drafts, *map(self._name, self._files())]))
        return self._size

    def give_way(self, excess: float) -> None:
        """Deletes at least that much, or all that there is."""
        while excess > 0 and self._drafts:
            excess -= self._delete(self._drafts.pop())
        for place in self._files() if excess > 0 else ():
            self._is_left[place] = False
            if (excess := excess - self._delete(self._name(place))) <= 0:
                return
        if excess > 0:
            self.has_deleted |= bool(self._is_left.any())
            self._size, self._is_left = 0, np.empty(0, bool)
            self._paths = self._versions = self._checksums = np.empty(0, np.uint64)
            self._has_file = self._is_left

    def delete_unused(self, since: float, seconds: float) -> None:
        """Deletes copies unused `since`, for at most so long. A seal puts an atime a few days ahead."""
        deadline = time.monotonic() + seconds
        for place in random.sample(files := self._files(), min(len(files), MOST_LOOKS)):
            if time.monotonic() > deadline:
                return
            with suppress(OSError):
                name = self._name(place)
                if os.lstat(name, dir_fd=self._directory.descriptor).st_atime < since:
                    self._is_left[place] = False
                    self._delete(name)

    def _files(self) -> list[int]:
        return list(np.flatnonzero(self._is_left & self._has_file).tolist())

    def _name(self, place: int) -> str:
        version = f"{self._versions[place]:016x}"
        return f"{version[0]}/{self._paths[place]:016x}{version}"

    def _size_of(self, name: str) -> int:
        with suppress(OSError):
            return os.lstat(name, dir_fd=self._directory.descriptor).st_blocks * 512
        return 0

    def _delete(self, name: str) -> int:
        self.count_as_claimed(size := self._size_of(name))
        self._directory.unlink(name)
        self.has_deleted = True
        return size
