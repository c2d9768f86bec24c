"""Everything that needs the catalog, put together."""

import resource
from typing import Protocol, cast

import numpy as np

from milkweed import pump
from milkweed.agent import warm
from milkweed.agent.changes import Changes
from milkweed.agent.fills import Fills, Served
from milkweed.agent.reads import Reads
from milkweed.agent.supply import Supply
from milkweed.agent.throttle import Throttle
from milkweed.catalog.mapped import Catalog
from milkweed.errors import TransferError, Warn
from milkweed.layout import Request, Status
from milkweed.pool.fence import Fences
from milkweed.pool.messages import AboutCatalog, Changed, HasCopies, Placing
from milkweed.pool.peers import Peers
from milkweed.pool.placement import Placement, Remind
from milkweed.pool.placer import Placer
from milkweed.pool.room import Room
from milkweed.settings import Settings
from milkweed.sources import Source
from milkweed.sources.directory import DirectorySource
from milkweed.store.copies import Copies
from milkweed.store.recovery import Lenders, recover
from milkweed.store.shelf import Shelf
from milkweed.store.window import MOST_COPIES, Window


def descriptors_allowed() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class Reader(Protocol):
    """What a shim can ask of a file, or of an object."""

    def open(self, piece: int, after_silence: bool) -> Served: ...
    def read(self, request: Request) -> Served: ...
    def copy_whole(self, request: Request) -> Served: ...


class Cache:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        shelves: list[Shelf],
        peers: Peers,
        fences: Fences | None,
        warn: Warn,
    ) -> None:
        self.catalog, self.peers = catalog, peers
        self.copies = Copies(shelves, catalog, warn)
        recover(self.copies)
        lenders = Lenders(self.copies)

        costs = np.ascontiguousarray(catalog.units["cost"]).data
        placement = Placement(
            peers.me,
            [member.capacity for member in peers.roster.members],
            costs,
            int(catalog.units["cost"][catalog.pooled].sum()),
            Room([shelf.limit for shelf in shelves], costs),
            cast(list[int], catalog.holders.data),
        )
        self.placer = Placer(placement, peers, catalog.id, self._evict)
        self.whole_units, self.partial_units = warm.adopt(
            catalog, self.copies, lenders, self.placer
        )
        self.copies.store.rooms = pump.as_bytes(placement.room.table)

        # Each of these may use an eighth of the descriptors.
        share = max(descriptors_allowed() // 8, 2)
        pump.limit_idle_connections(share)
        window = Window(catalog, settings.memory, min(share, MOST_COPIES))
        source: Source = DirectorySource(catalog.view)
        if settings.has_buckets:
            from milkweed.agent.objects import EitherSource, Objects

            source = either = EitherSource(catalog, settings.datasets, source)
        self.supply = Supply(catalog, source, Throttle(share // 2), peers)
        self.fills = Fills(self.supply, self.copies, lenders, window, self.placer, warn)
        self.reads = Reads(catalog, self.fills, peers, self.placer)
        self._objects: Reader = self.reads
        if settings.has_buckets:
            self._objects = Objects(catalog, either, self.fills, self.reads)
        self.changes = Changes(catalog, peers, fences)

        is_quick = peers.others and shelves and shelves[0].is_quicker_than_memory()
        pump.start_relaying(self.copies.store, shelves[0].slot.descriptor if is_quick else -1)

    def reader_of(self, piece: int) -> Reader:
        return self._objects if self.catalog.is_in_a_bucket(piece) else self.reads

    def hear(self, message: AboutCatalog) -> None:
        if message.catalog != self.catalog.id or message.sender >= self.peers.count:
            raise TransferError(Status.STRANGER)
        if isinstance(message, Placing):
            self.placer.hear(message, len(self.catalog.units))
        elif isinstance(message, Changed):
            self.changes.hear(message.marks)
        elif isinstance(message, HasCopies):
            for unit in set(message.units):
                if unit in self.placer.placement.pinned:
                    self.supply.donors.setdefault(unit, []).append(message.sender)

    def catch_up(self) -> None:
        """After a restart: pins made meanwhile could not be reported to this arbiter."""
        with self.placer.deciding() as outbox:
            outbox += [(node, Remind()) for node in self.peers.others]

    def _evict(self, unit: int) -> None:
        for piece in self.catalog.pieces_of(unit):
            if self.copies.tier_of(piece) != self.placer.placement.room.tier_of(unit):
                self.copies.delete(piece)
