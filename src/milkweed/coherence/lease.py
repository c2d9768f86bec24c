"""The lease: how long a node may go on believing its listings. Pure: no I/O, clock or thread.

In each *round* the job's leader asks every node for a *promise*: that for LEASE_MS from now, none of
its changes goes ahead until all nodes have heard of it, or that time has passed. The next round says
whether all gave theirs. Each of those promises was made after this node heard the round before that,
so its lease runs for LEASE_MS from then. Clocks need not agree, since no time ever travels.
"""

import zlib
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from milkweed.abi.layout import LEASE_MS
from milkweed.pool import Member, Stage
from milkweed.pool.messages import Round


class Circle(NamedTuple):
    """The job's nodes, as one of them sees them."""

    live: list[int]
    writers: frozenset[int]  # those of them that could change a dataset
    is_whole: bool  # no node that could is missing, or dead with its programs perhaps alive
    gone_untold: frozenset[int]  # they have ended, but some change of theirs may be unknown

    @property
    def digest(self) -> int:
        return zlib.crc32(ascii(sorted(self.live)).encode())


def circle_of(mates: Sequence[Member], expected: int, ended: Collection[int] = ()) -> Circle:
    """Takes the job's nodes, oldest first. `ended` are those whose machines are known to be gone."""
    live = [mate for mate in mates if mate.is_live]
    # A node's programs have ended if it has come again, as a restarted pod does.
    latest = {mate.machine: mate.token for mate in mates}
    dead = [mate for mate in mates if mate.is_dead and mate.stage < Stage.LEFT and mate.may_write]
    over = {
        each.token for each in dead if latest[each.machine] != each.token or each.token in ended
    }
    is_short = len(mates) < expected and any(mate.may_write for mate in mates)
    return Circle(
        live=[mate.token for mate in live],
        writers=frozenset(mate.token for mate in live if mate.may_write),
        is_whole=not is_short and len(over) == len(dead),
        gone_untold=frozenset(over | {mate.token for mate in mates if mate.left_untold}),
    )


class Lease:
    def __init__(self) -> None:
        self._heard: deque[tuple[int, int, int]] = deque(maxlen=2)  # leader, number and time

    def hear(self, round_: Round, now: int) -> int:
        """Returns when the lease that this round grants ends, or 0 if it grants none."""
        before = [(round_.leader, round_.number - back) for back in (2, 1)]
        is_granted = round_.was_complete and [heard[:2] for heard in self._heard] == before
        until = self._heard[0][2] + LEASE_MS if is_granted else 0
        self._heard.append((round_.leader, round_.number, now))
        return until

    def break_off(self) -> None:
        """Starts again, since this node has missed a round or could not take part in it."""
        self._heard.clear()
