"""The checksums of a job's copies: fixed records, appended as copies are published.

Nothing is synced. After a crash, a record without its copy is dropped, a copy without its record is
deleted, and a copy that never reached the disk fails its checksum.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milkweed.abi import pump
from milkweed.abi.layout import Record
from milkweed.base.files import publish
from milkweed.catalog import Catalog
from milkweed.store.directory import LEDGER, StoreDirectory

RECORD = np.dtype(Record)
OPAQUE = np.dtype((np.void, RECORD.itemsize))  # NumPy moves these far faster.
BLOCK_RECORDS, FEWEST_TO_SORT = 1 << 15, 1 << 17
# Records are sorted again at this ratio, so that repeats take little memory.
UNSORTED_TO_SORTED = 8
Records = NDArray[Any]


class LedgerReader:
    """Follows a ledger as it grows."""

    def __init__(self, directory: StoreDirectory, name: str = LEDGER) -> None:
        self._directory, self._name = directory, name
        self._inode = self._offset = 0
        self.damaged = 0  # records

    def news(self) -> Records:
        """Returns the unread records, the last for each copy, in the order that `find_in` needs."""
        records = [np.empty(0, RECORD)]
        for block in self._unread():
            are_sound = np.empty(len(block), np.bool_)
            format_, count = self._directory.format, len(block)
            pump.check_records(format_, block.ctypes.data, count, are_sound.ctypes.data)
            records.append(block if are_sound.all() else block[are_sound])
            self.damaged += count - len(records[-1])
            if sum(map(len, records[1:])) > max(
                UNSORTED_TO_SORTED * len(records[0]), FEWEST_TO_SORT
            ):
                records = [last_of_each(records)]
        return last_of_each(records)

    def _unread(self) -> Iterator[Records]:
        """Yields records by the block, without holes, since a damaged ledger may have any size."""
        with suppress(OSError):  # That is also how SEEK_DATA says that there is no more.
            flags = os.O_RDONLY | os.O_NONBLOCK
            with open(self._directory.open(self._name, flags), "rb", buffering=0) as file:
                if (inode := os.fstat(file.fileno()).st_ino) != self._inode:
                    self._inode, self._offset = inode, 0
                while True:
                    self._offset = file.seek(self._offset, os.SEEK_DATA)
                    content = file.read(BLOCK_RECORDS * RECORD.itemsize)
                    if not (count := len(content) // RECORD.itemsize):
                        return
                    self._offset += count * RECORD.itemsize
                    yield np.frombuffer(content, RECORD, count)


def last_of_each(blocks: list[Records]) -> Records:
    """Returns them sorted by version, which tells one copy from all others."""
    records = np.concatenate([each.view(OPAQUE) for each in blocks])
    versions = records.view(RECORD)["name"]["version"].copy()
    order = np.argsort(versions)
    firsts = np.flatnonzero(np.diff(versions[order], prepend=~versions[order[:1]]))
    return records.take(np.maximum.reduceat(order, firsts) if len(order) else order).view(RECORD)


def find_in(
    versions: NDArray[np.uint64], wanted: NDArray[np.uint64]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Returns where each of the wanted that is among the sorted versions lies: there, and here."""
    if not len(versions):
        return np.empty(0, np.intp), np.empty(0, np.intp)
    order = np.argsort(wanted)  # a search in order stays in the processor's cache
    places = np.empty(len(wanted), np.intp)
    places[order] = np.searchsorted(versions, wanted[order]).clip(max=len(versions) - 1)
    found = np.flatnonzero(versions[places] == wanted)
    return found, places[found]


def versions_of(catalog: Catalog, pieces: range, format_: int) -> NDArray[np.uint64]:
    versions = np.empty(len(pieces), np.uint64)
    pump.versions_of_pieces(catalog.view, pieces.start, pieces.stop, format_, versions.ctypes.data)
    return versions


def rewrite_ledger(directory: StoreDirectory, records: Records) -> None:
    with suppress(OSError):  # on a full disk, the old one will do
        publish(Path(LEDGER), records.tobytes(), at=directory.descriptor)


def open_ledger(directory: StoreDirectory) -> int:
    return directory.open(LEDGER, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
