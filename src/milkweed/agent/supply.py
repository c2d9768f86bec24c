"""Brings a piece's bytes, from a peer or from the source, into a descriptor."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from milkweed import pump
from milkweed.agent.throttle import Throttle
from milkweed.catalog.mapped import Catalog
from milkweed.errors import TransferError
from milkweed.layout import SMALL_FILE, Counter, Mark, Origin, Request, Status, Want, Work
from milkweed.pool.peers import PeerLostError, Peers
from milkweed.sources import Source

log = logging.getLogger(__name__)


class Supplier(NamedTuple):
    node: int | None = None  # None for the source
    flags: int = 0

    @property
    def origin(self) -> Origin:
        return Origin.SOURCE if self.node is None else Origin.PEER


SOURCE = Supplier()


class Supply:
    def __init__(self, catalog: Catalog, source: Source, throttle: Throttle, peers: Peers) -> None:
        self._catalog, self._source, self._peers = catalog, source, peers
        self.throttle = throttle
        self.awaited: list[int] = []  # pieces that we are asking a peer for, once for each thread
        self.donors: dict[int, list[int]] = {}  # by unit: nodes with copies from an earlier job

    def write(self, piece: int, supplier: Supplier, to: int, offset: int = 0) -> int:
        """Write the whole piece, and return its checksum."""
        request = Request(piece=piece, length=self._catalog.size_of(piece))
        try:
            if supplier.node is None:
                return self._from_a_donor_or_the_source(request, to, offset)
            with self._awaiting(piece):
                return self.fetch(supplier, request, to, offset)
        except TransferError as error:
            if error.status == Status.CHANGED:
                entry = self._catalog.entry_of(piece)
                log.info("%r has changed since the scan", self._catalog.path_of(entry))
                self._catalog.mark(entry, Mark.ALTERED)
            raise

    @contextmanager
    def _awaiting(self, piece: int) -> Iterator[None]:
        self.awaited.append(piece)
        try:
            yield
        finally:
            self.awaited.remove(piece)

    def is_plain(self, piece: int) -> bool:
        """Whether reading it from the source is no more than opening and copying a file."""
        has_donors = self._catalog.unit_of(piece) in self.donors
        return not has_donors and not self._catalog.is_in_a_bucket(piece)

    def _from_a_donor_or_the_source(self, request: Request, to: int, offset: int) -> int:
        for donor in self.donors.get(self._catalog.unit_of(request.piece), ()):
            self._peers.check(donor)  # our own asker will not wait out a full silence
            with suppress(TransferError, PeerLostError):
                return self.fetch(Supplier(donor, Want.IF_PRESENT), request, to, offset)
        if request.length >= SMALL_FILE and not offset:
            pump.give_huge_pages(to, request.length)
        with self.throttle.reading(Work(files=1, bytes=request.length)):
            checksum = self._source.read(request.piece, to, offset)
        pump.add_to_counter(self._catalog.view.session, Counter.BYTES_FROM_SOURCE, request.length)
        return checksum

    def fetch(self, supplier: Supplier, request: Request, to: int, offset: int = 0) -> int:
        """Write the requested range from a peer, and return its checksum."""
        assert supplier.node is not None
        request.flags = supplier.flags
        try:
            reply = self._peers.fetch(supplier.node, self._catalog.view, request, to, offset)
        except TransferError as error:
            if error.status != Status.DAMAGED:
                raise
            log.warning("piece %d came damaged from node %d", request.piece, supplier.node)
            request.flags |= Want.RECHECKED
            reply = self._peers.fetch(supplier.node, self._catalog.view, request, to, offset)
        if supplier.flags & Want.UNPINNED:
            self._catalog.view.session.contents.window_pays = reply.window_pays
        return int(reply.checksum)
