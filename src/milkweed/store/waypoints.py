"""The tiers' logs of checksums for each 64 KiB, by which a peer's sample of a copy is tested.

native/pump/waypoints.c has the format. A log is opened when it is first needed, which for most warm
jobs is never.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_uint64

from milkweed.abi import pump
from milkweed.abi.layout import CHECKED_BLOCK, SMALL_FILE, Request
from milkweed.catalog import Catalog
from milkweed.store.directory import WAYPOINTS
from milkweed.store.tier import OpenTier


class Waypoints:
    def __init__(self, tiers: Sequence[OpenTier], catalog: Catalog) -> None:
        self._tiers, self._catalog = tiers, catalog
        self._logs: dict[int, int] = {}  # by tier
        self._lock = threading.Lock()

    @contextmanager
    def taking(self, piece: int, tier: int | None) -> Iterator[None]:
        """Takes waypoints of the piece's checksum, which this thread computes meanwhile."""
        if tier is None or tier >= len(self._tiers) or not self._may_be_sampled(piece):
            yield
            return
        log = self._log_of(tier)
        pump.begin_waypoints(self._catalog.view, piece)
        try:
            yield
        except BaseException:
            log = -1
            raise
        finally:
            pump.end_waypoints(self._catalog.view, piece, log)

    def fit(self, wanted: Request, tier: int, descriptor: int, base: int) -> bool:
        """Returns whether the range is sound. Its piece starts at `base` in the descriptor."""
        self._log_of(tier)
        view = self._catalog.view
        return bool(pump.is_range_sound(view, wanted, descriptor, base, byref(c_uint64())))

    def _may_be_sampled(self, piece: int) -> bool:
        """Returns whether the piece needs waypoints. One of a single block has its own checksum."""
        size = self._catalog.size_of(piece)
        return size >= SMALL_FILE or (size > CHECKED_BLOCK and self._catalog.is_chunk(piece))

    def _log_of(self, tier: int) -> int:
        """Returns a descriptor of the tier's log, or -1 if it cannot be opened now."""
        with self._lock, suppress(OSError):
            if tier not in self._logs:
                flags = os.O_RDWR | os.O_CREAT | os.O_NONBLOCK
                self._logs[tier] = self._tiers[tier].directory.open(WAYPOINTS, flags)
                pump.load_waypoints(self._catalog.view, self._logs[tier])
            return self._logs[tier]
        return -1
