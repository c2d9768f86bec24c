"""Lists one directory, and describes its entries, a batch at a time."""

import ctypes
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from milkweed.abi import pump
from milkweed.abi.layout import Flag
from milkweed.sources.folder import Folder, known_as

LISTING_BYTES = 128 << 10
SMALLEST_DIRENT = 24


@dataclass
class Names:
    """A batch of a listing, which takes a fraction of the memory that entries do."""

    text: bytes
    types: NDArray[np.uint8]
    inos: NDArray[np.uint64]


def list_names(directory: int) -> Iterator[Names]:
    text, size = np.empty(LISTING_BYTES, np.uint8), ctypes.c_uint64()
    types = np.empty(LISTING_BYTES // SMALLEST_DIRENT, np.uint8)
    inos = np.empty(len(types), np.uint64)
    buffers = text.ctypes.data, types.ctypes.data, inos.ctypes.data, ctypes.byref(size)
    while count := pump.checked(pump.list_some(directory, LISTING_BYTES, *buffers)):
        yield Names(text[: size.value].tobytes(), types[:count].copy(), inos[:count].copy())


def as_folder(batches: list[Names]) -> Folder:
    folder = Folder.of_names(b"".join(names.text for names in batches))
    entries = folder.entries
    if batches:
        entries["type"] = np.concatenate([names.types for names in batches])
        entries["ino"] = np.concatenate([names.inos for names in batches])
    for index in np.flatnonzero(entries["name_length"] <= 2).tolist():
        if folder.name(index) in (b".", b".."):
            entries["flags"][index] = Flag.DOT
    return folder


def describe(directory: int, folder: Folder, start: int, stop: int) -> NDArray[np.uint64]:
    """Fills in the entries flagged as known, or else clears the flag. Returns each one's device."""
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
