"""Reads pieces from their sources, and counts that for the throttle and the summary."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from milkweed.abi import pump
from milkweed.abi.layout import SMALL_FILE, Counter, Request, Want, Work
from milkweed.abi.transfer_errors import TransferError
from milkweed.catalog import Catalog
from milkweed.pool import PeerLostError, Peers, Placer
from milkweed.reading.plan import SLOW_TO_LOAD
from milkweed.reading.policy.pace import Pace
from milkweed.reading.policy.residence import Residence
from milkweed.reading.policy.throttle import Throttle
from milkweed.sources import Identity
from milkweed.sources.combined import Sources
from milkweed.store import Copies


@dataclass
class _Ends:
    """The head and tail of a shard that is being written, which come before the rest."""

    descriptor: int
    are_there: bool = False
    is_settled: threading.Event = field(default_factory=threading.Event)

    def arrive(self) -> None:
        self.are_there = True
        self.is_settled.set()


class SourceReader:
    def __init__(
        self,
        catalog: Catalog,
        sources: Sources,
        placer: Placer,
        copies: Copies,
        peers: Peers,
        most_at_once: int,
    ) -> None:
        self._catalog, self.sources, self._placer, self._peers = catalog, sources, placer, peers
        self._copies = copies
        self.throttle, self.pace, self.residence = Throttle(most_at_once), Pace(), Residence()
        self._ends: dict[int, _Ends] = {}
        self._ends_lock = threading.Lock()
        self._has_packed = bool(sources.all_packed())

    @property
    def wants_timing(self) -> bool:
        """Says whether the agent must make a few reads itself, while programs go to the source."""
        return self.pace.wants_source_timed or self.residence.wants_probes

    def is_virtual(self, piece: int) -> bool:
        if self.sources.are_all_real:  # spares most jobs the spelling of a path
            return False
        return self.sources.of(self._catalog.path_of(self._catalog.entry_of(piece))).is_virtual

    def is_packed(self, piece: int) -> bool:
        if not self._has_packed:
            return False
        return bool(self.sources.packed(self._catalog.path_of(self._catalog.entry_of(piece))))

    def read_piece(self, piece: int, to: int, at: int) -> int:
        """Writes the piece, and returns its checksum. A spare on a peer is tried before the source."""
        size = self._catalog.size_of(piece)
        spares = self._placer.nodes_with_spares(self._catalog.unit_of(piece))
        for node in () if self.pace.peers_are_slower else spares:
            self._peers.check(node)  # a ping first: a dead node would cost the reader 3 s
            with suppress(TransferError, PeerLostError):
                return self.read_spare(node, piece, to, at)
        if size < SLOW_TO_LOAD:
            return self.read_range(piece, 0, size, to, at)
        self._ends[piece] = ends = _Ends(to)
        try:
            file = self._catalog.identity_of(self._catalog.entry_of(piece))
            return self.read_file(file, 0, size, to, at, ends.arrive)
        finally:
            with self._ends_lock:
                self._ends.pop(piece, None)
            ends.is_settled.set()

    def open_ends(self, piece: int) -> int | None:
        """Returns a descriptor with the ends of a shard that is being read, once they are there."""
        if not (ends := self._ends.get(piece)):
            return None
        ends.is_settled.wait()
        with self._ends_lock:
            is_open = ends.are_there and self._ends.get(piece) is ends
            return pump.checked(pump.reopen(ends.descriptor)) if is_open else None

    def read_spare(self, node: int, piece: int, to: int, at: int) -> int:
        wanted = Request(flags=Want.AS_SPARE, piece=piece, length=self._catalog.size_of(piece))
        return self._peers.fetch(node, self._catalog.view, wanted, to, at)

    def read_range(self, piece: int, start: int, size: int, to: int, at: int) -> int:
        file = self._catalog.identity_of(self._catalog.entry_of(piece))
        return self.read_file(file, start + self._catalog.start_of(piece), size, to, at)

    def read_file(
        self,
        file: Identity,
        start: int,
        size: int,
        to: int,
        at: int,
        on_ends: Callable[[], None] | None = None,
    ) -> int:
        with self.throttle.reading(Work(files=1, bytes=size)):
            checksum = self.sources.of(file.path).read(file, start, size, to, at, on_ends)
        if not (self._has_packed and self.sources.packed(file.path)):
            self._catalog.count(Counter.BYTES_FROM_SOURCE, size)
        return checksum

    def is_plain(self, piece: int) -> bool:
        """Returns whether its unit is of small files, which take no more than opening and copying."""
        catalog = self._catalog
        return not (
            catalog.size_of(piece) >= SMALL_FILE
            or catalog.is_chunk(piece)
            or self.is_virtual(piece)
            or self._placer.nodes_with_spares(catalog.unit_of(piece))
        )

    def fill_plain_files(self, pieces: range) -> int:
        """Fills small files of one unit in C. Returns the first piece that is left to the executor."""
        if not pieces or not self.is_plain(pieces.start):
            return pieces.start
        with self.throttle.reading(work := Work()):
            return self._copies.fill_from_source(pieces, work)
