"""Learns when every node has reached a milestone, with no coordinator to lose.

Each node counts how many in a row, from itself round the ring, are known to be there, and extends
that by the count of the first one beyond. The counts double, so a node asks about log N others.
"""

import threading
import time

from milkweed.pool.messages import Milestone, Reach
from milkweed.pool.peers import PeerLostError, Peers

LONG_POLL_SECONDS = 1.0


class Barrier:
    def __init__(self) -> None:
        self._reach = dict.fromkeys(Milestone, 0)
        self._progress = threading.Condition()

    def wait(self, peers: Peers, milestone: Milestone, seconds: float = float("inf")) -> None:
        """A node that is lost, or has left, counts as being there."""
        deadline, reach = time.monotonic() + seconds, 1
        self.set(milestone, reach)
        while reach < peers.count and time.monotonic() < deadline:
            node = (peers.me + reach) % peers.count
            try:
                further = peers.call(
                    node, Reach(milestone), patient=milestone != Milestone.FINISHED
                )
            except PeerLostError:
                further = 1
            reach += further if isinstance(further, int) else 1
            self.set(milestone, min(reach, peers.count))

    def set(self, milestone: Milestone, reach: int) -> None:
        with self._progress:
            self._reach[milestone] = reach
            self._progress.notify_all()

    def answer(self, milestone: Milestone) -> int:
        with self._progress:
            return self._progress.wait_for(lambda: self._reach[milestone], LONG_POLL_SECONDS)
