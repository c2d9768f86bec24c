"""The checksums of a job's copies: fixed records, appended as copies are published.

Nothing is synced. After a crash, a record without its copy is dropped, a copy without its record is
deleted, and a copy that never reached the disk fails its checksum.
"""

import os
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
Records = NDArray[Any]


class LedgerReader:
    """Follows a ledger as it grows."""

    def __init__(self, directory: StoreDirectory, view: View) -> None:
        self.directory, self._view = directory, view
        self._inode = self._offset = 0

    def news(self) -> tuple[NDArray[np.uint32], Records]:
        """The unread records that are of this catalog's pieces, the last for each, by piece."""
        records = np.frombuffer(self._unread(), RECORD)[::-1].copy()
        pieces = np.empty(len(records), np.uint32)
        pump.match_records(self._view, records.ctypes.data, len(records), pieces.ctypes.data)
        pieces, firsts = np.unique(pieces, return_index=True)
        return pieces[pieces != NO_ENTRY], records[firsts[pieces != NO_ENTRY]]

    def _unread(self) -> bytes:
        try:
            with open(self.directory.open(LEDGER, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                if (inode := os.fstat(file.fileno()).st_ino) != self._inode:
                    self._inode, self._offset = inode, 0
                file.seek(self._offset)
                content = file.read()
        except OSError:
            return b""
        whole = len(content) - len(content) % RECORD.itemsize
        self._offset += whole
        return content[:whole]


def rewrite_ledger(directory: StoreDirectory, records: Records) -> None:
    with suppress(OSError):  # on a full disk, the old one will do
        publish(Path(LEDGER), records.tobytes(), at=directory.descriptor)


def open_ledger(directory: StoreDirectory) -> int:
    return directory.open(LEDGER, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
