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
from milkweed.abi.layout import NO_ENTRY, Record, View
from milkweed.base.files import publish
from milkweed.store.directory import LEDGER, StoreDirectory

RECORD = np.dtype(Record)
OPAQUE = np.dtype((np.void, RECORD.itemsize))  # which numpy moves far faster
BLOCK_RECORDS = 1 << 15
Records = NDArray[Any]


class LedgerReader:
    """Follows a ledger as it grows."""

    def __init__(self, directory: StoreDirectory, view: View) -> None:
        self._directory, self._view = directory, view
        self._piece_count = view.catalog.contents.piece_count
        self._inode = self._offset = 0
        self.unmatched = 0  # records that are damaged, or of no piece of this catalog

    def news(self) -> tuple[NDArray[np.uint32], Records]:
        """The unread records that are of this catalog's pieces, the last for each, by piece."""
        pieces, records = [np.empty(0, np.uint32)], [np.empty(0, RECORD)]
        for block in self._unread():
            matched = np.empty(len(block), np.uint32)
            format_, count = self._directory.format, len(block)
            pump.match_records(self._view, format_, block.ctypes.data, count, matched.ctypes.data)
            is_matched = matched != NO_ENTRY
            pieces.append(matched[is_matched])
            records.append(block if is_matched.all() else block[is_matched])
            self.unmatched += count - len(pieces[-1])
            if sum(map(len, pieces)) > 2 * self._piece_count:
                unique, lasts = _last_of_each(pieces, records)
                pieces, records = [unique], [lasts]
        return _last_of_each(pieces, records)

    def _unread(self) -> Iterator[Records]:
        """A block at a time and without its holes, since a damaged ledger may have any size."""
        with suppress(OSError):  # which is also how SEEK_DATA says that there is no more
            flags = os.O_RDONLY | os.O_NONBLOCK
            with open(self._directory.open(LEDGER, flags), "rb", buffering=0) as file:
                if (inode := os.fstat(file.fileno()).st_ino) != self._inode:
                    self._inode, self._offset = inode, 0
                while True:
                    self._offset = file.seek(self._offset, os.SEEK_DATA)
                    content = file.read(BLOCK_RECORDS * RECORD.itemsize)
                    if not (count := len(content) // RECORD.itemsize):
                        return
                    self._offset += count * RECORD.itemsize
                    yield np.frombuffer(content, RECORD, count)


def _last_of_each(pieces: list[Any], records: list[Records]) -> tuple[NDArray[np.uint32], Records]:
    named = np.concatenate(pieces)
    if len(named) < BLOCK_RECORDS:
        unique, lasts = np.unique(named[::-1], return_index=True)
        return unique, np.concatenate(records)[::-1][lasts]
    places = np.zeros(named.max() + 1, np.uint32)  # several times quicker than sorting so many
    np.maximum.at(places, named, np.arange(1, len(named) + 1, dtype=np.uint32))
    unique = np.flatnonzero(places).astype(np.uint32)
    return unique, np.concatenate([each.view(OPAQUE) for each in records]).take(
        places[unique] - 1
    ).view(RECORD)


def rewrite_ledger(directory: StoreDirectory, records: Records) -> None:
    with suppress(OSError):  # on a full disk, the old one will do
        publish(Path(LEDGER), records.tobytes(), at=directory.descriptor)


def open_ledger(directory: StoreDirectory) -> int:
    return directory.open(LEDGER, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
