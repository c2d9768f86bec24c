"""The job's copies: making, opening, verifying and deleting them.

`places` is what the shims read without a lock, so it is set after a copy is whole and cleared before
it is unlinked. Callers must not work on one piece from two threads at once.
"""

import ctypes
import errno
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from milkweed import pump
from milkweed.catalog.mapped import Catalog
from milkweed.catalog.units import cost_of
from milkweed.errors import TransferError, Warn
from milkweed.layout import COPY_NAME_SIZE, Flag, Place, Record, Status
from milkweed.sources.directory import checksum_of_file
from milkweed.store.ledger import open_ledger
from milkweed.store.shelf import Shelf

Writer = Callable[[int], int]  # fills a descriptor, and returns the checksum
UNVERIFIED = Place.UNVERIFIED.value
OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT)
OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Copies:
    def __init__(self, shelves: list[Shelf], catalog: Catalog, warn: Warn) -> None:
        self.shelves, self.catalog, self._warn = shelves, catalog, warn
        self._places = catalog.places.data  # quicker to index than an array
        self.ledgers: dict[int, int] = {}
        self._lock = threading.Lock()
        for tier in range(len(shelves)):
            self._show_to_shims(tier)

    def _show_to_shims(self, tier: int) -> None:
        path = os.fsencode(self.shelves[tier].slot.path)
        self.catalog.view.session.contents.tiers[tier].value = path

    def name_of(self, piece: int) -> bytes:
        buffer = ctypes.create_string_buffer(COPY_NAME_SIZE)
        return bytes(pump.name_of_copy(self.catalog.view, piece, buffer))

    def tier_of(self, piece: int) -> int | None:
        place = self._places[piece]
        return place % UNVERIFIED - 1 if place else None

    def is_ready(self, piece: int) -> bool:
        return 0 < self._places[piece] < UNVERIFIED

    def open(self, piece: int, recheck: bool = False) -> int | None:
        """A descriptor of a copy that is known to be good. A bad one is deleted."""
        place = self._places[piece]
        if not place:
            return None
        descriptor: int = pump.open_copy(self.catalog.view, piece)
        if descriptor < 0 and (error := pump.last_error()).errno in OUT_OF_DESCRIPTORS:
            raise error
        if descriptor >= 0:
            if (self.is_ready(piece) and not recheck) or self._verify(piece, descriptor):
                return descriptor
            os.close(descriptor)
        if self.delete(piece) and not place & UNVERIFIED:
            tier = self.shelves[place - 1].tier.path
            self._warn(
                f"copies in {tier} were deleted or damaged; fetching them again", "lost copies"
            )
        return None

    def _verify(self, piece: int, descriptor: int) -> bool:
        try:
            checksum = checksum_of_file(descriptor, self.catalog.size_of(piece))
        except TransferError:
            return False
        if checksum != self.catalog.view.checksums[piece]:
            return False
        with self._lock:
            self._places[piece] &= ~UNVERIFIED
        return True

    def make(self, piece: int, tier: int, write: Writer) -> None:
        """Raises OSError if the disk fails, and whatever `write` does."""
        shelf, cost = self.shelves[tier], cost_of(self.catalog.size_of(piece))
        if not shelf.reserve(cost):
            raise TransferError(Status.FULL)
        try:
            try:
                checksum = self._write(piece, shelf, write)
            except OSError as error:
                if not self._mend(tier, error, cost):
                    raise
                checksum = self._write(piece, shelf, write)
        except BaseException:
            shelf.release(cost)
            raise
        self.record(piece, tier, checksum, tier + 1)

    def _write(self, piece: int, shelf: Shelf, write: Writer) -> int:
        name, directory = self.name_of(piece), shelf.slot.descriptor
        part = name + b".part"
        descriptor = os.open(part, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory)
        try:
            try:
                checksum = write(descriptor)
            except BaseException:
                os.close(descriptor)
                raise
            view = self.catalog.view
            pump.checked(pump.publish_copy(view, piece, descriptor, directory, part, name))
        except BaseException:
            with suppress(OSError):
                os.unlink(part, dir_fd=directory)
            raise
        return checksum

    def _mend(self, tier: int, error: OSError, cost: int) -> bool:
        shelf = self.shelves[tier]
        if error.errno in OUT_OF_ROOM:
            return shelf.make_way(max(4 * cost, shelf.limit // 16))
        if error.errno != errno.ENOENT:
            return False
        self._warn(f"copies in {shelf.tier.path} were deleted; fetching them again", "lost copies")
        with self._lock:
            if not shelf.slot.is_whole():
                # Other threads may still be using the old descriptors, so those stay open.
                shelf.slot.unlock()
                shelf.claim_slot()
                self.ledgers[tier] = open_ledger(shelf.slot)
                self._show_to_shims(tier)
        return True

    def record(self, piece: int, tier: int, checksum: int, place: int) -> None:
        if tier in self.ledgers and not self.catalog.flags_of(piece) & Flag.FRESH:
            record = Record()
            pump.make_record(self.catalog.view, piece, checksum, record)
            with suppress(OSError):  # it is only the next job that will miss this copy
                os.write(self.ledgers[tier], bytes(record))
        self.catalog.view.checksums[piece] = checksum
        self._places[piece] = place

    def delete(self, piece: int) -> bool:
        with self._lock:
            if (tier := self.tier_of(piece)) is None:
                return False
            self._places[piece] = 0
            self.shelves[tier].slot.unlink(os.fsdecode(self.name_of(piece)))
        self.shelves[tier].release(cost_of(self.catalog.size_of(piece)))
        return True
