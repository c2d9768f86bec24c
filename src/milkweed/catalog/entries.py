"""What can be asked of entries, whether they lie in a survey or in the catalog."""

import ctypes
import stat

from milkweed.abi import pump
from milkweed.abi.layout import PATH_SIZE, VIRTUAL_DEVICE, View
from milkweed.sources import Identity


class EntryTable:
    def __init__(self, view: View) -> None:
        self.view = view
        self._names_at = ctypes.addressof(view.names.contents)

    def path_of(self, entry: int) -> bytes:
        buffer = ctypes.create_string_buffer(PATH_SIZE)
        return bytes(pump.path_of_entry(self.view, entry, buffer) or b"")

    def name_of(self, entry: int) -> bytes:
        return ctypes.string_at(self._names_at + self.view.entries[entry].name_at)

    def after_name(self, entry: int) -> bytes:
        """Returns a link's target, or a virtual file's version."""
        it = self.view.entries[entry]
        return ctypes.string_at(self._names_at + it.name_at + it.name_length + 1)

    def is_directory(self, entry: int) -> bool:
        return stat.S_ISDIR(self.view.entries[entry].mode)

    def identity_of(self, entry: int) -> Identity:
        it = self.view.entries[entry]
        version = self.after_name(entry) if it.device == VIRTUAL_DEVICE else b""
        return Identity(self.path_of(entry), it.size, it.mode, it.ino, it.mtime, it.ctime, version)
