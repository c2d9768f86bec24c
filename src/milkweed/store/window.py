"""Copies in memory, for what has no room on disk, within --memory."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable

from milkweed.abi import pump
from milkweed.base.files import is_open_elsewhere
from milkweed.catalog import Catalog, cost_of
from milkweed.store.copies import Copy, Writer

MOST_COPIES = 1024


def nameless_copy(catalog: Catalog, piece: int, write: Writer) -> Copy:
    """A nameless file in memory, which lasts while somebody has it open."""
    with open(pump.checked(pump.create_nameless()), "rb", buffering=0) as file:
        checksum = write(file.fileno(), 0)
        descriptor = pump.checked(pump.finish_nameless(catalog.view, piece, file.fileno()))
        return Copy(descriptor, checksum, is_new=True)


class Window:
    def __init__(self, catalog: Catalog, size: int, most_copies: int) -> None:
        self._catalog, self._most_copies = catalog, most_copies
        self.size = self.limit = size  # the limit is lower while the job needs the memory
        self._copies: OrderedDict[int, Copy] = OrderedDict()  # least recently used first
        self.used = 0
        self.on_evicted: Callable[[int], None] = lambda piece: None
        self._lock = threading.Lock()

    def has(self, piece: int) -> bool:
        return piece in self._copies

    def open(self, piece: int) -> Copy | None:
        with self._lock:
            if (copy := self._copies.get(piece)) is None:
                return None
            self._copies.move_to_end(piece)
            return Copy(pump.checked(pump.reopen(copy.descriptor)), copy.checksum)

    def fill(self, piece: int, write: Writer) -> Copy | None:
        """Open the copy, first writing it if need be. None if there is no room.

        Needs the piece's lock.
        """
        if copy := self.open(piece):
            return copy
        if not self._reserve(cost := cost_of(self._catalog.size_of(piece))):
            return None
        try:
            kept = nameless_copy(self._catalog, piece, write)
        except BaseException:
            with self._lock:
                self.used -= cost
            raise
        with self._lock:
            self._copies[piece] = kept
            return kept._replace(descriptor=pump.checked(pump.reopen(kept.descriptor)))

    def resize(self, limit: int) -> None:
        self.limit = limit
        self.trim()

    def trim(self) -> None:
        if self.used > self.limit:
            self._reserve(0)

    def _reserve(self, cost: int) -> bool:
        if cost > self.limit:
            return False
        evicted = []
        with self._lock:
            for piece, copy in list(self._copies.items()):
                if self.used + cost <= self.limit and len(self._copies) < self._most_copies:
                    break
                if not is_open_elsewhere(copy.descriptor):  # or closing it would free nothing
                    evicted.append(self._copies.pop(piece).descriptor)
                    self.used -= cost_of(self._catalog.size_of(piece))
                    self.on_evicted(piece)
            fits = self.used + cost <= self.limit and len(self._copies) < self._most_copies
            self.used += cost * fits
        for descriptor in evicted:
            os.close(descriptor)
        return fits
