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
from milkweed.pool import Member, Milestone
from milkweed.pool.messages import Round


class JobView(NamedTuple):
    """The job's nodes, as one of them sees them."""

    live: list[int]
    writers: frozenset[int]  # those of them that could change a dataset
    is_whole: bool  # no node that could is missing, or dead with its programs perhaps alive
    gone_untold: frozenset[int]  # they have ended, but some change of theirs may be unknown

    @property
    def digest(self) -> int:
        return zlib.crc32(ascii(sorted(self.live)).encode())


def view_of_job(job_nodes: Sequence[Member], expected: int, ended: Collection[int] = ()) -> JobView:
    """Takes the job's nodes, oldest first. `ended` are those whose machines are known to be gone."""
    live = [member for member in job_nodes if member.is_live]
    # A node's programs have ended if it has come again, as a restarted pod does.
    latest = {member.machine: member.node_id for member in job_nodes}
    dead = [
        member
        for member in job_nodes
        if member.is_dead and member.milestone < Milestone.LEFT and member.may_write
    ]
    over = {
        each.node_id
        for each in dead
        if latest[each.machine] != each.node_id or each.node_id in ended
    }
    is_short = len(job_nodes) < expected and any(member.may_write for member in job_nodes)
    return JobView(
        live=[member.node_id for member in live],
        writers=frozenset(member.node_id for member in live if member.may_write),
        is_whole=not is_short and len(over) == len(dead),
        gone_untold=frozenset(
            over | {member.node_id for member in job_nodes if member.left_untold}
        ),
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
