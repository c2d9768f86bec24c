"""Decides whether peers are so much slower than the source that reads should go there. No I/O.

Both are timed as a reader meets them: a transfer at a time, however many run beside it.
"""

import math
from typing import NamedTuple

REQUEST_COST = 64 << 10  # Opening a file costs as much as reading this many bytes.
CLEARLY = 2.0  # A peer is slow if it takes this many times as long as the source, and GRACE on top.
GRACE = 1 / 200e6  # Sparing the source is worth this many seconds a byte.
# The source is taken to need this many seconds a byte until it has been timed.
UNTIMED_SOURCE = 1 / 50e6
# Peers are bypassed once they have lost us this much time, over this many looks.
LOST_SECONDS, SLOW_LOOKS = 0.5, 3
# They are bypassed for 20 times as long as it took to find that out, up to two minutes.
BYPASS_FACTOR, LONGEST_BYPASS = 20, 120.0
REMEMBERED_SECONDS = 1.0  # A rate is the average over this many seconds of transfers.
RETIMING_SECONDS = 2.0  # While peers are bypassed, the source is timed this often.


class Totals(NamedTuple):
    files: int = 0
    bytes: int = 0
    seconds: float = 0.0


class _Rate:
    def __init__(self, unknown: float) -> None:
        self.seconds_a_byte, self._totals = unknown, Totals()
        self._work = self._seconds = 0.0

    def update(self, totals: Totals) -> tuple[float, float]:
        """Returns the work and the seconds that are new."""
        files, size, seconds = (now - was for now, was in zip(totals, self._totals, strict=True))
        self._totals, work = totals, size + files * REQUEST_COST
        if work:
            kept = min(REMEMBERED_SECONDS / max(self._seconds, 1e-9), 1)
            self._work, self._seconds = self._work * kept + work, self._seconds * kept + seconds
            self.seconds_a_byte = self._seconds / self._work
        return work, seconds


class Pace:
    def __init__(self) -> None:
        self.peers_are_slower = False
        self.wants_source_timed = False  # A program's own reads of the source are not timed.
        self._peers, self._source = _Rate(0), _Rate(UNTIMED_SOURCE)
        self._lost, self._slow_looks, self._was_contended = 0.0, 0, False
        self._slow_since = self._bypass_until = self._peers_timed_at = 0.0
        self._source_timed_at = -math.inf

    def look(
        self, now: float, from_peers: Totals, from_source: Totals, is_contended: bool = False
    ) -> None:
        """Updates the decision. While threads queue for processors, slow transfers are not counted."""
        if self._source.update(from_source)[0]:
            self._source_timed_at = now
        work, seconds = self._peers.update(from_peers)
        fair = CLEARLY * self._source.seconds_a_byte + GRACE
        if self.peers_are_slower:
            # Peers are tried again after a while, or once the source has become as slow.
            self.peers_are_slower = (
                now < self._bypass_until
                and self._peers.seconds_a_byte > self._source.seconds_a_byte + GRACE
            )
        elif work and is_contended:
            self._lost /= 2 if self._was_contended else 1
        elif work:
            is_slow = seconds > work * fair
            lost = seconds - work * (self._source.seconds_a_byte + GRACE if is_slow else fair)
            # Many transfers at once lose no more than the time that passes.
            self._count(now, min(lost, now - self._peers_timed_at, LOST_SECONDS / 2))
        self._was_contended = is_contended
        if work:
            self._peers_timed_at = now
        is_stale = now > self._source_timed_at + RETIMING_SECONDS
        self.wants_source_timed = self.peers_are_slower and is_stale

    def _count(self, now: float, lost: float) -> None:
        if not self._lost:
            self._slow_since, self._slow_looks = now, 0
        self._lost = max(self._lost + lost, 0)
        self._slow_looks += lost > 0
        if self._lost >= LOST_SECONDS and self._slow_looks >= SLOW_LOOKS:
            duration = BYPASS_FACTOR * max(now - self._slow_since, self._lost)
            self._bypass_until = now + min(duration, LONGEST_BYPASS)
            self.peers_are_slower, self._lost = True, 0.0
