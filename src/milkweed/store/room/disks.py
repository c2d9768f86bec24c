"""Keeps each tier within the room that its disk has: it gives way as that fills, and grows again."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from milkweed.base.sizes import format_size
from milkweed.base.threads import start_thread
from milkweed.errors import Warn
from milkweed.store.other_stores import OtherStores
from milkweed.store.room.reservations import Reservations
from milkweed.store.tier import OpenTier

LOOK_SECONDS = 0.2
CALM_SECONDS = 2.0  # Room must have been free this long before we take it.
# A smaller change of a limit is ignored, since each has every node place afresh.
TOLERANCE = 1 / 64


class Disks:
    def __init__(
        self,
        tiers: Sequence[OpenTier],
        other_stores: OtherStores,
        reservations: Reservations,
        set_limit: Callable[[int, int], None],
        warn: Warn,
    ) -> None:
        self._tiers = dict(enumerate(tiers))
        self._other_stores, self._reservations = other_stores, reservations
        self._set_limit, self._warn, self._lock = set_limit, warn, threading.Lock()
        self._short_at = dict.fromkeys(self._tiers, 0.0)
        self._other_jobs = dict.fromkeys(self._tiers, 0)
        self._has_ended = False

    def start(self) -> None:
        if self._tiers:
            start_thread(self._watch)

    def _watch(self) -> None:
        for tier in self._tiers.values():
            tier.remove_expired()
        while not self._has_ended:
            time.sleep(LOOK_SECONDS)
            self.look()

    def look(self, may_grow_at_once: bool = False) -> None:
        with self._lock, suppress(OSError):
            for index, tier in () if self._has_ended else self._tiers.items():
                others = self._other_stores.exchange_holdings(index)
                if tier.in_memory:  # Its limit is memory.py's to set.
                    continue
                if others.jobs < self._other_jobs[index]:
                    tier.count_ended_jobs_again()
                self._other_jobs[index] = others.jobs
                now, limit = time.monotonic(), tier.limit_now(others)
                allowed = self._reservations.limits[index]  # lower after the disk has refused
                if limit <= allowed * (1 + TOLERANCE):
                    self._short_at[index] = now
                    must_change = limit < allowed * (1 - TOLERANCE)
                else:
                    # The files that are new to the catalog may be those that another job holds.
                    is_shared = may_grow_at_once and others.jobs > 0
                    must_change = is_shared or now - self._short_at[index] >= CALM_SECONDS
                if must_change:
                    self._tell_if_pressed(tier, limit, others.jobs)
                    self._set_limit(index, limit)

    def _tell_if_pressed(self, tier: OpenTier, limit: int, other_jobs: int) -> None:
        if tier.state.used > limit:
            why = "is shared with your other jobs" if other_jobs else "is short"
            self._warn(
                f"room in {tier.name} {why}, so this node keeps only {format_size(limit)} of "
                "copies there for now",
                tier.name,
            )

    def leave_tidy(self) -> None:
        with self._lock, suppress(OSError):
            self._has_ended = True
            for index, tier in self._tiers.items():
                tier.delete_unused()
                if (limit := tier.lasting_limit()) is not None and tier.held > limit:
                    self._set_limit(index, limit)
                tier.say_what_is_left()
