"""A dataset on a mounted file system."""

import ctypes
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from milkweed import pump
from milkweed.errors import TransferError
from milkweed.layout import CHUNK_SIZE, Flag, View
from milkweed.sources.folder import Folder, known_as
from milkweed.threads import Workers

LISTING_BYTES = 128 << 10
SMALLEST_DIRENT = 24
PARALLEL_RANGES, SMALLEST_RANGE = 16, 1 << 20


@dataclass
class Names:
    """A stretch of a listing: a fraction of the memory that entries take."""

    text: bytes
    types: NDArray[np.uint8]
    inos: NDArray[np.uint64]


def list_names(directory: int) -> Iterator[Names]:
    text, size = np.empty(LISTING_BYTES, np.uint8), ctypes.c_uint64()
    types = np.empty(LISTING_BYTES // SMALLEST_DIRENT, np.uint8)
    inos = np.empty(len(types), np.uint64)
    buffers = text.ctypes.data, types.ctypes.data, inos.ctypes.data
    while count := pump.checked(pump.list_some(directory, LISTING_BYTES, *buffers, size)):
        yield Names(text[: size.value].tobytes(), types[:count].copy(), inos[:count].copy())


def as_folder(stretches: list[Names]) -> Folder:
    folder = Folder.of_names(b"".join(names.text for names in stretches))
    entries = folder.entries
    if stretches:
        entries["type"] = np.concatenate([names.types for names in stretches])
        entries["ino"] = np.concatenate([names.inos for names in stretches])
    for index in np.flatnonzero(entries["name_length"] <= 2).tolist():
        if folder.name(index) in (b".", b".."):
            entries["flags"][index] = Flag.DOT
    return folder


def describe(directory: int, folder: Folder, start: int, stop: int) -> NDArray[np.uint64]:
    """Fill in the entries flagged as known, or else clear the flag. Returns each one's device."""
    entries = folder.entries[start:stop]
    devices = np.zeros(len(entries), np.uint64)
    pump.stat_entries(
        directory, folder.names, entries.ctypes.data, devices.ctypes.data, len(entries)
    )
    for index in (start + np.flatnonzero(known_as(entries, stat.S_IFLNK))).tolist():
        try:
            folder.targets[index] = os.readlink(folder.name(index), dir_fd=directory)
        except OSError:
            folder.entries["flags"][index] = 0
    return devices


class DirectorySource:
    def __init__(self, view: View) -> None:
        self._view = view
        self._workers = Workers(PARALLEL_RANGES)

    def read(self, piece: int, to: int, offset: int = 0) -> int:
        size = pump.size_of_piece(self._view, piece)
        if size > CHUNK_SIZE:
            return self._read_in_parallel(piece, size, to, offset)
        checksum = ctypes.c_uint64()
        pump.raise_for(pump.copy_from_source(self._view, piece, to, offset, checksum))
        return checksum.value

    def _read_in_parallel(self, piece: int, size: int, to: int, offset: int) -> int:
        source = pump.open_source(self._view, piece)
        if source < 0:
            raise TransferError(-source)

        # A shard that is asked for all at once comes sooner, and is read while another node's comes.
        stride = SMALLEST_RANGE if size < PARALLEL_RANGES * CHUNK_SIZE else CHUNK_SIZE

        def copy(start: int) -> None:
            length = min(stride, size - start)
            pump.raise_for(pump.copy_source_range(source, start, length, to, offset + start))

        try:
            self._workers.map(copy, range(0, size, stride))
            pump.raise_for(pump.check_source(self._view, piece, source))
        finally:
            os.close(source)
        return pump.checksum_of_file(to, size, offset)
