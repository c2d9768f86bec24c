"""The window: recent copies in memory, within --memory, of what has no room on a tier.

native/pump/window.c keeps them, so that the pump can follow a shortcut into the window by itself.
"""

import ctypes
import errno
import os
from contextlib import suppress

from milkweed.abi import pump
from milkweed.abi.layout import WindowState
from milkweed.catalog import Catalog
from milkweed.store.copies import Copy, Writer


def nameless_copy(catalog: Catalog, piece: int, size: int, write: Writer) -> Copy:
    """Returns a copy of that many bytes of the piece, which lasts while somebody has it open."""
    with open(pump.checked(pump.begin_nameless(catalog.view, piece, size)), "rb", 0) as file:
        checksum = write(file.fileno(), 0)
        descriptor = pump.checked(pump.finish_nameless(catalog.view, piece, file.fileno()))
        return Copy(descriptor, checksum, is_new=True)


class Window:
    def __init__(self, catalog: Catalog, size: int, most_copies: int) -> None:
        self._catalog, self.size = catalog, size
        session = catalog.session
        self.state = WindowState(ctypes.pointer(session), limit=size, most_copies=most_copies)
        ctypes.memset(
            session.places.window, 0, ctypes.sizeof(session.places.window)
        )  # of a dead agent
        with suppress(OSError):
            session.places.agent_pid = int(os.readlink("/proc/self"))

    @property
    def used(self) -> int:
        return int(self.state.used)

    def has(self, piece: int) -> bool:
        return bool(pump.is_in_window(self.state, piece))

    def can_take_a_chunk_ahead(self) -> bool:
        return bool(pump.can_take_a_chunk_ahead(self.state))

    def open(self, piece: int) -> Copy | None:
        checksum = ctypes.c_uint64()
        descriptor = pump.open_in_window(self.state, piece, ctypes.byref(checksum))
        if descriptor < 0 and ctypes.get_errno() == errno.ENOENT:
            return None
        return Copy(pump.checked(descriptor), checksum.value)

    def fill(self, piece: int, write: Writer) -> Copy | None:
        """Opens the copy, first writing it if need be. Returns None if there is no room.

        The caller must have the piece's lock.
        """
        if copy := self.open(piece):
            return copy
        cost = pump.cost_of_copy(self._catalog.view, piece)
        if not pump.reserve_in_window(self.state, cost):
            return None
        try:
            copy = nameless_copy(self._catalog, piece, self._catalog.size_of(piece), write)
        except BaseException:
            pump.release_in_window(self.state, cost)
            raise
        pump.add_to_window(self.state, piece, copy.descriptor, cost, copy.checksum)
        return copy

    def resize(self, limit: int) -> None:
        """Evicts what no longer fits, but for copies that programs have open."""
        pump.resize_window(self.state, limit)
