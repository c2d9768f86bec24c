"""The parts that place, store and serve copies, put together."""

import resource
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from milkweed.abi import pump
from milkweed.abi.layout import MOST_IN_WINDOW
from milkweed.abi.settings import Settings
from milkweed.agent.access_times import AccessTimes
from milkweed.agent.handover import hand_over, take_over
from milkweed.agent.spooled import Spooled
from milkweed.agent.used_files import UsedFiles
from milkweed.base.threads import start_thread
from milkweed.catalog import Catalog, Growth
from milkweed.errors import Warn
from milkweed.pool import BATCH, Membership, Milestone, Peers, Placer
from milkweed.pool.messages import Answer, Placing, ReadGroup, TakeFromGroup, TakeOver, WasRead
from milkweed.reading import Executor, Requests, SourceReader, keep_timing
from milkweed.sources.combined import Sources
from milkweed.store import Book, Copies, OpenTier, Window, open_public_tier

CLAIM_SECONDS = 10.0  # We wait this long for the arbiters to answer a claim.


def descriptors_allowed() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _window_size(settings: Settings, tiers: Sequence[OpenTier]) -> int:
    """Returns --memory, and any room that a temporary tier could not find on a file system."""
    wanted = sum(tier.size for tier in settings.tiers if tier.is_temporary)
    return settings.memory + max(wanted - sum(tier.size for tier in tiers), 0)


class Cache:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        sources: Sources,
        tiers: Sequence[OpenTier],
        membership: Membership,
        peers: Peers,
        warn: Warn,
    ) -> None:
        self.catalog, self._settings, self._tiers = catalog, settings, tiers
        self._membership, self._peers = membership, peers
        self.copies = copies = Copies(tiers, catalog, warn, open_public_tier(settings, warn))
        # Each of these may use an eighth of the descriptors.
        share = max(descriptors_allowed() // 8, 2)
        pump.limit_idle_connections(share)
        window = Window(catalog, _window_size(settings, tiers), min(share, MOST_IN_WINDOW))
        self.book = book = Book(tiers, window, copies, catalog, warn)
        self.placer = placer = Placer(catalog, book, copies, membership, peers)
        self._source = source = SourceReader(catalog, sources, placer, copies, peers, share // 2)
        self.throttle = source.throttle
        self.executor = Executor(
            catalog, placer, copies, peers, window, source, min(share, MOST_IN_WINDOW), warn
        )
        self.requests = Requests(catalog, copies, peers, self.executor)
        self.prefetch, self.whole_copies = self.executor.prefetch, self.executor.whole_copies
        self.weights = self.executor.weights
        self._spooled = Spooled(catalog, sources, placer, self.prefetch.fill)
        self.access_times = AccessTimes(UsedFiles(catalog, sources), membership, peers)

    def start(self, session_file: Path) -> None:
        """Starts the background work. This node must have told the pool that it is placing."""
        settings = self._settings
        if settings.pool and not settings.strict:
            start_thread(keep_timing, self.catalog, self._source, self.placer)
        self.executor.shortcuts.start()
        self.book.start(session_file)
        self.placer.start()

    def adopt(self, growth: Growth) -> tuple[list[int], list[int]]:
        """Sets room aside for the new units that have copies here, and deletes what has none or has
        been displaced. Returns the units that are whole here, and the others."""
        catalog, placer, pieces = self.catalog, self.placer, growth.pieces
        tiers = self.copies.find_copies(pieces)
        self.book.count(pieces)
        displaced, retired = catalog.retire_displaced()
        for piece in displaced:
            self.copies.delete(piece)
        placer.follow_catalog(retired)
        for piece in filter(pieces.__contains__, catalog.huge_files):
            tier = int(tiers[piece - pieces.start])
            if tier and placer.reserve_spare(catalog.unit_of(piece), tier - 1):
                placer.keep_whole(piece)
        for chunk in self.copies.chunks_inside(pieces).tolist():
            tiers[chunk - pieces.start] = tiers[chunk - pieces.start] or placer.has_room(
                catalog.unit_of(chunk)
            )
        units_of_pieces = catalog.pieces["unit"][pieces.start : pieces.stop]
        present = np.flatnonzero((tiers != 0) & catalog.pooled[units_of_pieces])
        units, firsts, counts = np.unique(
            units_of_pieces[present], return_index=True, return_counts=True
        )
        is_whole = counts == catalog.units["count"][units]
        # Counted from 1. The public tier comes last, and cannot take the rest of a partial unit.
        homes = np.minimum.reduceat(tiers[present], firsts).tolist() if len(units) else []
        whole: list[int] = []
        partial: list[int] = []
        for index in np.lexsort((~is_whole, catalog.pins[units] == 0)).tolist():
            is_at_home = is_whole[index] or homes[index] <= len(self._tiers)
            if placer.reserve_spare(
                unit := int(units[index]), homes[index] - 1 if is_at_home else None
            ):
                (whole if is_whole[index] else partial).append(unit)
        placer.restore_pins(growth.units)
        self.copies.fit_reservations(pieces)
        return whole + self._spooled.reserve(growth.units), partial

    def claim(self, units: list[int]) -> None:
        """Asks to pin these units. A node that was first hears that it can fetch them from here."""
        for start in range(0, len(units), BATCH):
            self.placer.locate(units[start : start + BATCH], CLAIM_SECONDS)
        if units:
            self.placer.flush(CLAIM_SECONDS)

    def fetch_files(self, entries: list[int]) -> None:
        self.prefetch.fetch_files(entries, self.whole_copies.start)

    def start_copying_spools(self) -> None:
        self._spooled.start_copying()

    def drop_outdated(self) -> None:
        for tier in self._tiers:
            tier.drop_outdated()

    def hear(self, message: Placing | TakeOver | ReadGroup | TakeFromGroup | WasRead) -> Answer:
        match message:
            case Placing():
                self.placer.hear(message)
            case TakeOver():
                take_over(message, self.catalog, self.placer, self.copies, self._source)
            case ReadGroup() | TakeFromGroup():
                self.prefetch.packed.hear(message)
            case WasRead():
                return self.access_times.answer(message)
        return None

    def has_refreshed_access_times(self) -> bool:
        return self.access_times.is_finished()

    def shortage(self) -> int:
        return self.placer.shortage()

    def finish(self) -> None:
        """Leaves the tiers as the next job should find them."""
        self.book.leave_tidy()
        self.copies.finish()

    def hand_over(self) -> None:
        # The job's other nodes must be leaving too, or they would be offered what they cannot keep.
        self._membership.await_milestone(Milestone.LEAVING, None)
        hand_over(self.catalog, self.placer, self.copies, self._peers)
