"""Reads pieces from their sources, and counts that for the throttle and the summary."""

from contextlib import suppress

from milkweed.abi import pump
from milkweed.abi.layout import SMALL_FILE, Counter, Request, Want, Work
from milkweed.abi.transfer_errors import TransferError
from milkweed.agent.reading.throttle import Throttle
from milkweed.catalog import Catalog
from milkweed.pool import PeerLostError, Peers, Placer
from milkweed.sources import Identity
from milkweed.sources.combined import Sources


class SourceReader:
    def __init__(
        self, catalog: Catalog, sources: Sources, placer: Placer, peers: Peers, most_at_once: int
    ) -> None:
        self._catalog, self._sources, self._placer, self._peers = catalog, sources, placer, peers
        self._copies = placer.copies
        self.throttle = Throttle(most_at_once)

    def is_virtual(self, piece: int) -> bool:
        if self._sources.are_all_real:  # spares most jobs the spelling of a path
            return False
        return self._sources.of(self._catalog.path_of(self._catalog.entry_of(piece))).is_virtual

    def read_piece(self, piece: int, to: int, at: int) -> int:
        """Returns the checksum. A spare on a peer is tried before the source."""
        size = self._catalog.size_of(piece)
        for node in self._placer.nodes_with_spares(self._catalog.unit_of(piece)):
            self._peers.check(node)  # a ping first: a dead node would cost the reader 3 s
            with suppress(TransferError, PeerLostError):
                return self.read_spare(node, piece, to, at)
        if size >= SMALL_FILE:
            pump.give_huge_pages(to, size)
        return self.read_range(piece, 0, size, to, at)

    def read_spare(self, node: int, piece: int, to: int, at: int) -> int:
        wanted = Request(flags=Want.AS_SPARE, piece=piece, length=self._catalog.size_of(piece))
        return self._peers.fetch(node, self._catalog.view, wanted, to, at)

    def read_range(self, piece: int, start: int, size: int, to: int, at: int) -> int:
        file = self._catalog.identity_of(self._catalog.entry_of(piece))
        return self.read_file(file, start + self._catalog.start_of(piece), size, to, at)

    def read_file(self, file: Identity, start: int, size: int, to: int, at: int) -> int:
        with self.throttle.reading(Work(files=1, bytes=size)):
            checksum = self._sources.of(file.path).read(file, start, size, to, at)
        self._catalog.count(Counter.BYTES_FROM_SOURCE, size)
        return checksum

    def fill_plain_files(self, pieces: range) -> int:
        """Of one unit. Returns the first piece that takes more than opening and copying a file."""
        catalog, first = self._catalog, pieces.start
        if (
            not pieces
            or catalog.size_of(first) >= SMALL_FILE
            or catalog.is_chunk(first)
            or self.is_virtual(first)
            or self._placer.nodes_with_spares(catalog.unit_of(first))
        ):
            return first
        with self.throttle.reading(work := Work()):
            return self._copies.fill_from_source(pieces, work)
