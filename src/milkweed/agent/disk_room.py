"""Keeps each tier within the room that its disk has: it gives way as that fills, and grows again."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from milkweed.abi.layout import CHUNK_SIZE, Flag
from milkweed.base.sizes import format_size
from milkweed.base.threads import start_thread
from milkweed.catalog import Catalog
from milkweed.errors import Warn
from milkweed.pool import Placer
from milkweed.store import OpenTier

LOOK_SECONDS = 0.2
CALM_SECONDS = 2.0  # for which room must have been free before it is taken
TOLERANCE = 1 / 64  # of a limit: each change of one has every node of the pool place afresh
log = logging.getLogger(__name__)


class DiskRoom:
    def __init__(self, tiers: Sequence[OpenTier], placer: Placer, warn: Warn) -> None:
        self._tiers = {index: tier for index, tier in enumerate(tiers) if not tier.in_memory}
        self._placer, self._warn, self._lock = placer, warn, threading.Lock()
        self._short_at = dict.fromkeys(self._tiers, 0.0)
        self._has_ended = False

    def start(self) -> None:
        if self._tiers:
            start_thread(self._watch)

    def follow(self, catalog: Catalog, pieces: range) -> None:
        """Before any of these new pieces is copied, since tiny ones take more than their size."""
        owners = catalog.pieces["entry"][pieces.start : pieces.stop]
        sizes, is_huge = (
            catalog.entries["size"][owners],
            catalog.entries["flags"][owners] & Flag.HUGE,
        )
        sizes = np.where(is_huge, np.uint64(CHUNK_SIZE), sizes)
        for tier in self._tiers.values() if len(pieces) else ():
            tier.room.count(sizes)
        self._look()

    def _watch(self) -> None:
        for tier in self._tiers.values():
            tier.remove_expired()
        while not self._has_ended:
            time.sleep(LOOK_SECONDS)
            self._look()

    def _look(self) -> None:
        with self._lock, suppress(OSError):
            for index, tier in () if self._has_ended else self._tiers.items():
                now, limit = time.monotonic(), tier.limit_now()
                allowed = self._placer.limit_of(index)  # lower after the disk has refused a copy
                if limit <= allowed * (1 + TOLERANCE):
                    self._short_at[index] = now
                is_calm = now - self._short_at[index] >= CALM_SECONDS
                if limit < allowed * (1 - TOLERANCE) or is_calm:
                    self._tell_if_pressed(tier, limit)
                    self._resize(index, limit)

    def _tell_if_pressed(self, tier: OpenTier, limit: int) -> None:
        if tier.state.used > limit:
            self._warn(
                f"room in {tier.name} is short, so this node keeps only {format_size(limit)} of "
                "copies there for now",
                tier.name,
            )

    def _resize(self, index: int, limit: int) -> None:
        self._placer.resize_tier(index, limit)
        self._tiers[index].resize(limit)
        log.info("copies may take %s of %s", format_size(limit), self._tiers[index].name)

    def leave_tidy(self) -> None:
        """At the job's end."""
        with self._lock, suppress(OSError):
            self._has_ended = True
            for index, tier in self._tiers.items():
                tier.delete_unused()
                if (limit := tier.lasting_limit()) is not None and tier.held > limit:
                    self._resize(index, limit)
                tier.say_what_is_left()
