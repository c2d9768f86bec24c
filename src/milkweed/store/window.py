"""Copies in memory, for what has no room on disk, within --memory."""

import fcntl
import os
import threading
from collections import OrderedDict
from typing import NamedTuple

from milkweed import pump
from milkweed.catalog.mapped import Catalog
from milkweed.catalog.units import cost_of
from milkweed.store.copies import Writer

MOST_COPIES = 1024


class Transit(NamedTuple):
    descriptor: int
    checksum: int


class Window:
    """Callers must not work on one piece from two threads at once, and close what they get."""

    def __init__(self, catalog: Catalog, limit: int, most_copies: int) -> None:
        self._catalog, self.limit, self._most_copies = catalog, limit, most_copies
        self._copies: OrderedDict[int, Transit] = OrderedDict()  # least recently used first
        self.used = 0
        self._lock = threading.Lock()

    def open(self, piece: int) -> Transit | None:
        with self._lock:
            if (copy := self._copies.get(piece)) is None:
                return None
            self._copies.move_to_end(piece)
            return Transit(pump.checked(pump.reopen(copy.descriptor)), copy.checksum)

    def load(self, piece: int, write: Writer) -> Transit | None:
        """Returns None if there is no room."""
        size = self._catalog.size_of(piece)
        if not self._reserve(cost_of(size)):
            return None
        try:
            with open(pump.checked(pump.create_transit()), "rb", buffering=0) as file:
                checksum = write(file.fileno())
                kept = pump.checked(pump.finish_transit(self._catalog.view, piece, file.fileno()))
        except BaseException:
            with self._lock:
                self.used -= cost_of(size)
            raise
        with self._lock:
            self._copies[piece] = Transit(kept, checksum)
            return Transit(pump.checked(pump.reopen(kept)), checksum)

    def _reserve(self, cost: int) -> bool:
        if cost > self.limit:
            return False
        evicted = []
        with self._lock:
            for piece, copy in list(self._copies.items()):
                if self.used + cost <= self.limit and len(self._copies) < self._most_copies:
                    break
                if not _is_open_elsewhere(copy.descriptor):
                    evicted.append(self._copies.pop(piece).descriptor)
                    self.used -= cost_of(self._catalog.size_of(piece))
            fits = self.used + cost <= self.limit and len(self._copies) < self._most_copies
            self.used += cost * fits
        for descriptor in evicted:
            os.close(descriptor)
        return fits


def _is_open_elsewhere(descriptor: int) -> bool:
    """A copy that a program has open or mapped keeps its memory. Only then is a lease refused."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False
