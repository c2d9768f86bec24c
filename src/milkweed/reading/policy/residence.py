"""Whether the source's small files are in this node's memory already. No I/O.

Then a read of one troubles no server, and a copy or a peer costs many times what it does.
"""

from typing import NamedTuple

# A decision needs the first number of reads of the source, and goes by the latest second number.
FEWEST, REMEMBERED = 64, 512
# At most this share of them may have waited: one wait costs as much as dozens of misses.
MOST_WAITS = 0.02
PATIENCE = 8192  # So many misses cost about a second. A job that has fewer keeps all its copies.
# While the source is in memory, the agent reads it this often to see if that still holds.
PROBE_SECONDS = 2.0


class Reads(NamedTuple):
    """Counts of reads. One that lost its processor meanwhile counts only in `all`."""

    all: float = 0
    from_memory: float = 0
    waited: float = 0

    @property
    def are_from_memory(self) -> bool:
        return self.from_memory >= self.all / 2 and self.waited <= self.all * MOST_WAITS


class Residence:
    def __init__(self) -> None:
        self.is_in_memory = False  # It has been so for long enough to leave reads to the source.
        self.wants_probes = False  # a program's own reads tell us nothing
        self._totals = self._lately = Reads()
        self._from_peers = self._wasted = 0.0
        self._sure_until = 0.0

    def look(self, now: float, totals: Reads, from_peers: int, has_peers: bool) -> None:
        """Updates the decision from totals. A lone node pays once for each file, and goes on."""
        new = Reads(*(count - was for count, was in zip(totals, self._totals, strict=True)))
        if new.all:
            kept = min(max(REMEMBERED - new.all, 0) / max(self._lately.all, 1), 1)
            self._lately = Reads(*(a * kept + b for a, b in zip(self._lately, new, strict=True)))
            self._sure_until = now + PROBE_SECONDS if new.are_from_memory else now
        is_waste = has_peers and self._lately.all >= FEWEST and self._lately.are_from_memory
        self._wasted = self._wasted + new.all + from_peers - self._from_peers if is_waste else 0
        self._totals, self._from_peers = totals, from_peers
        self.is_in_memory = self._wasted >= PATIENCE
        self.wants_probes = self.is_in_memory and now >= self._sure_until
