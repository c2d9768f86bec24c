"""The one owner of how much room this job has on its node, and of what that is set aside for."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from milkweed.abi import pump
from milkweed.base.sizes import format_size
from milkweed.base.threads import start_thread
from milkweed.catalog import Catalog
from milkweed.errors import Warn
from milkweed.store.copies import Copies
from milkweed.store.room.disks import Disks
from milkweed.store.room.held_memory import keep_counting
from milkweed.store.room.memory import Memory
from milkweed.store.room.reservations import Reservations
from milkweed.store.tier import OpenTier
from milkweed.store.window import Window

log = logging.getLogger(__name__)


class Book:
    """Keeps the book. Placement asks `reservations` for room, and is told when a limit changes."""

    def __init__(
        self,
        tiers: Sequence[OpenTier],
        window: Window,
        copies: Copies,
        catalog: Catalog,
        warn: Warn,
    ) -> None:
        self._tiers, self._catalog = tiers, catalog
        costs = catalog.tables.whole("units")["cost"].data
        self.reservations = Reservations([t.limit for t in tiers], costs, copies.reserved.data)
        self._tell_placement: Callable[[int, int], object] = self.reservations.resize
        self._disks = Disks(tiers, copies.other_stores, self.reservations, self._set_limit, warn)
        self._memory = Memory(tiers, window, catalog.session, self._set_limit, warn)
        if disks := [tier for tier in tiers if not tier.in_memory]:
            pump.use_as_spare_disk(disks[0].directory.descriptor)

    def subscribe(self, on_limit: Callable[[int, int], object]) -> None:
        """Has `on_limit` called with a tier and its new limit. It must give up what no longer fits."""
        self._tell_placement = on_limit

    def start(self, session_file: Path) -> None:
        self._memory.start()
        self._disks.start()
        start_thread(keep_counting, self._catalog.session, session_file, self._tiers)

    def count(self, pieces: range) -> None:
        """Takes note of new pieces before any is copied, since tiny ones take more than their size."""
        sizes = self._catalog.sizes_of(pieces)
        for tier in self._tiers if len(pieces) else ():
            tier.disk_share.count(sizes)
        self._disks.look(may_grow_at_once=True)

    def leave_tidy(self) -> None:
        """Deletes what must not outlast the job."""
        self._disks.leave_tidy()

    def _set_limit(self, index: int, limit: int) -> None:
        self._tell_placement(index, limit)
        self._tiers[index].resize(limit)
        log.info("copies may take %s of %s", format_size(limit), self._tiers[index].name)
