"""Whole local copies of chunked files, for programs that map them or read them through stdio."""

import ctypes
import logging
import os
from concurrent.futures import Future

from milkweed import pump
from milkweed.agent.fills import Fills, Served
from milkweed.agent.holders import Holders
from milkweed.agent.supply import SOURCE, Supplier
from milkweed.catalog.mapped import Catalog
from milkweed.errors import TransferError
from milkweed.layout import CHUNK_SIZE, NOBODY
from milkweed.pool.peers import Peers
from milkweed.pool.placement import Outbox
from milkweed.pool.placer import Placer
from milkweed.threads import Workers

log = logging.getLogger(__name__)


class WholeCopies:
    def __init__(
        self, catalog: Catalog, fills: Fills, holders: Holders, peers: Peers, placer: Placer
    ) -> None:
        self._catalog, self._fills, self._holders = catalog, fills, holders
        self._peers, self._placer = peers, placer
        self._making: dict[int, Future[None]] = {}
        # Being the only maker of these copies, the one thread needs no piece's lock, and readers of
        # the file never wait behind it.
        self._files, self._chunks = Workers(1), Workers(4)

    def queue(self, piece: int) -> Future[None] | None:
        """Returns None if there is no room for it."""
        with self._placer.deciding() as outbox:
            making = self._making.get(piece)
            if (not making or making.done()) and self._find_room(piece, outbox):
                self._making[piece] = self._files.submit(self._make, piece)
            return self._making.get(piece)

    def _find_room(self, piece: int, outbox: Outbox) -> bool:
        """Chunks are no use to a program that maps the file, so they give way if that helps."""
        placement, unit = self._placer.placement, self._catalog.unit_of(piece)
        if placement.room.keep_lasting(unit):
            return True
        chunks = placement.pinned & set(
            map(self._catalog.unit_of, self._catalog.chunks_from(piece))
        )
        if placement.room.largest_gap(without=chunks) < self._catalog.units["cost"][unit]:
            return False
        for chunk in chunks:
            outbox += placement.release(chunk)
        return placement.room.keep_lasting(unit)

    def _make(self, piece: int) -> None:
        def write(to: int) -> int:
            chunks = self._catalog.chunks_from(piece)
            self._chunks.map(lambda c: self._copy(c, to, chunks.index(c) * CHUNK_SIZE), chunks)
            return pump.checksum_of_file(to, self._catalog.size_of(piece))

        try:
            # No reader waits for this: until it is there, they are given chunks.
            if served := self._fills.from_disk(piece):
                os.close(served.descriptor)
            else:
                self._fills.make(piece, write)
        except (TransferError, OSError) as error:
            log.warning("no whole copy of piece %d: %r", piece, error)
            with self._placer.deciding():
                self._placer.placement.room.drop(self._catalog.unit_of(piece))

    def _copy(self, chunk: int, to: int, offset: int) -> None:
        """Chunks go through the pool, so that nodes that all map the file still read it once."""

        def from_holder(holder: int) -> Served | None:
            if holder == self._peers.me and (served := self._fills.to_disk(chunk, SOURCE)):
                return served
            supplier = SOURCE if holder in (NOBODY, self._peers.me) else Supplier(holder)
            self._fills.supply.write(chunk, supplier, to, offset)
            return None

        served = self._fills.from_disk(chunk)
        if not served:
            alone = not self._peers.others
            served = from_holder(NOBODY) if alone else self._holders.ask(chunk, from_holder)
        if served:
            try:
                size, checksum = self._catalog.size_of(chunk), ctypes.c_uint64()
                pump.raise_for(pump.copy_range(served.descriptor, 0, size, to, offset, checksum))
            finally:
                os.close(served.descriptor)
