"""Whole local copies of huge files, for programs that map them or read them through stdio."""

import ctypes
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from milkweed.abi import pump
from milkweed.abi.layout import Status
from milkweed.abi.transfer_errors import TransferError
from milkweed.base.threads import Workers
from milkweed.catalog import Catalog
from milkweed.pool import Placer, Served
from milkweed.store import Copy, TierFailedError

log = logging.getLogger(__name__)


class WholeCopies:
    def __init__(
        self, catalog: Catalog, placer: Placer, read_chunk: Callable[[int], Served]
    ) -> None:
        self._catalog, self._placer, self._read_chunk = catalog, placer, read_chunk
        self._copies = placer.copies
        self._making: dict[int, Future[None]] = {}
        self._lock = threading.Lock()
        # Being the only maker of these copies, the one thread needs no piece's lock, and readers of
        # the file never wait behind it.
        self._files, self._chunks = Workers(1), Workers(4)

    def start(self, piece: int) -> Future[None] | None:
        """Makes the copy, or verifies it. Returns None if there is no room for it."""
        unit = self._catalog.unit_of(piece)
        # Chunks are no use to a program that maps the file, so they give way if that helps.
        chunks = map(self._catalog.unit_of, self._catalog.chunks_from(piece))
        with self._lock:
            making = self._making.get(piece)
            if (not making or making.done()) and self._placer.pin_for_this_node(unit, chunks):
                self._making[piece] = self._files.submit(self._make, piece)
            return self._making.get(piece)

    def wait_for(self, piece: int) -> Copy | None:
        """Returns None if there is no room; raises TransferError if the making has failed."""
        if making := self.start(piece):
            making.result()
        if copy := self._copies.open(piece):
            return copy._replace(is_new=True)
        if making:
            raise TransferError(Status.REFUSED)
        return None

    def _make(self, piece: int) -> None:
        try:
            if copy := self._copies.open(piece):
                os.close(copy.descriptor)
            else:
                self._copies.make(piece, partial(self._write, piece))
        except (TransferError, TierFailedError, OSError) as error:
            log.warning("no whole copy of piece %d: %r", piece, error)
            tier = error.tier if isinstance(error, TierFailedError) else None
            self._placer.drop(self._catalog.unit_of(piece), failed_tier=tier)

    def _write(self, piece: int, to: int) -> int:
        self._chunks.map(partial(self._write_chunk, piece, to), self._catalog.chunks_from(piece))
        return pump.checksum_of_file(to, self._catalog.size_of(piece))

    def _write_chunk(self, piece: int, to: int, chunk: int) -> None:
        if not self._placer.has_room(self._catalog.unit_of(piece)):
            raise TransferError(Status.FULL)  # the job needs the memory
        served = self._read_chunk(chunk)
        pump.raise_for(served.status)
        try:
            size, start = self._catalog.size_of(chunk), self._catalog.start_of(chunk)
            unused = ctypes.byref(ctypes.c_uint64())
            pump.raise_for(pump.copy_range(served.descriptor, 0, size, to, start, unused))
        finally:
            os.close(served.descriptor)
