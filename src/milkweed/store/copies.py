"""The job's copies: making, opening, verifying and deleting them, by the steps in pump/store.c."""

import ctypes
import errno
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from milkweed import pump
from milkweed.catalog.mapped import Catalog
from milkweed.errors import TransferError, Warn
from milkweed.layout import COPY_NAME_SIZE, Place, Status, Store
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
        self._locked = bytearray(len(catalog.pieces))
        self.store = Store(ctypes.pointer(catalog.view), locked=pump.as_bytes(self._locked))
        self._mending = threading.Lock()
        for tier, shelf in enumerate(shelves):
            self.store.shelves[tier] = ctypes.pointer(shelf.shelving)
            self._show_to_shims(tier)

    def _show_to_shims(self, tier: int) -> None:
        path = os.fsencode(self.shelves[tier].slot.path)
        self.catalog.view.session.contents.tiers[tier].value = path

    @contextmanager
    def locked(self, piece: int) -> Iterator[None]:
        """Needed to make or verify a piece's copy."""
        if not pump.try_lock_piece(self.store, piece):
            pump.lock_piece(self.store, piece)
        try:
            yield
        finally:
            pump.unlock_piece(self.store, piece)

    def is_locked(self, piece: int) -> bool:
        return bool(self._locked[piece])

    def cost_of(self, piece: int) -> int:
        return int(pump.cost_of_copy(self.catalog.view, piece))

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
        descriptor: int = pump.open_any_copy(self.catalog.view, piece)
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
            checksum = pump.checksum_of_file(descriptor, self.catalog.size_of(piece))
        except TransferError:
            return False
        is_sound = checksum == self.catalog.view.checksums[piece]
        return is_sound and bool(pump.mark_verified(self.store, piece))

    def make(self, piece: int, tier: int, write: Writer) -> None:
        """Raises OSError if the disk fails, and whatever `write` does."""
        shelf, cost = self.shelves[tier], self.cost_of(piece)
        if not shelf.reserve(cost):
            raise TransferError(Status.FULL)
        try:
            try:
                self._write(piece, tier, write)
            except OSError as error:
                if not self._mend(tier, error, cost):
                    raise
                self._write(piece, tier, write)
        except BaseException:
            shelf.release(cost)
            raise

    def _write(self, piece: int, tier: int, write: Writer) -> None:
        draft = pump.checked(pump.begin_draft(self.store, piece, tier))
        try:
            checksum = write(draft)
        except BaseException:
            pump.discard_draft(self.store, piece, tier, draft)
            raise
        pump.checked(pump.publish_draft(self.store, piece, tier, draft, checksum))

    def _mend(self, tier: int, error: OSError, cost: int) -> bool:
        shelf = self.shelves[tier]
        if error.errno in OUT_OF_ROOM:
            return shelf.make_way(max(4 * cost, shelf.limit // 16))
        if error.errno != errno.ENOENT:
            return False
        self._warn(f"copies in {shelf.tier.path} were deleted; fetching them again", "lost copies")
        with self._mending:
            if not shelf.slot.is_whole():
                # Other threads may still be using the old descriptors, so those stay open.
                shelf.slot.unlock()
                shelf.claim_slot()
                shelf.shelving.ledger = open_ledger(shelf.slot)
                self._show_to_shims(tier)
        return True

    def delete(self, piece: int) -> bool:
        """Returns whether there was a copy."""
        return bool(pump.delete_copy(self.store, piece))
