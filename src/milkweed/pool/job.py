"""The nodes of this node's job, and the way in which one of them says something to all.

A word spreads down a binary tree, and the replies are merged on their way back. So no node sends it
more than twice, and it takes about log N steps.
"""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from milkweed.base.threads import Workers
from milkweed.pool.membership import Membership
from milkweed.pool.messages import Answer, Message, Replies, Spread
from milkweed.pool.peers import PeerLostError, Peers
from milkweed.pool.roster import Member, Milestone

# There must be no queue: a message could wait for a thread whose own message waits for it.
MOST_AT_ONCE = 4096
Hear = Callable[[Any], Replies]
log = logging.getLogger(__name__)


def halves(nodes: Sequence[int]) -> list[Sequence[int]]:
    """Returns the branches below a node. The first of each passes the word on to the rest of it."""
    middle = (len(nodes) + 1) // 2
    return [half for half in (nodes[:middle], nodes[middle:]) if half]


class Job:
    def __init__(self, membership: Membership, peers: Peers) -> None:
        self._membership, self._peers = membership, peers
        self._senders = Workers(MOST_AT_ONCE)
        self.me = peers.me

    def job_nodes(self) -> list[Member]:
        """Returns the job's nodes, with this one and those that are gone, the oldest first."""
        me = self._membership.me
        members = (
            [each for each in self._membership.all() if each.job == me.job] if me.job else [me]
        )
        return sorted(members, key=lambda member: (member.node_id != me.job, member.age))

    def is_reachable(self, node: int) -> bool:
        return self._membership.is_reachable(node)

    def leader(self) -> int:
        """Returns the node that lists for this one. Two that disagree on it only do work twice."""
        paths = self._membership.me.paths
        able = (
            member.node_id
            for member in self.job_nodes()
            if member.paths == paths
            and member.milestone < Milestone.LEAVING
            and self.is_reachable(member.node_id)
        )
        return next(able, self.me)

    def ask(self, node: int, message: Message) -> Answer:
        """Returns None if the node is lost."""
        with suppress(PeerLostError, OSError):
            return self._peers.call(node, message)
        return None

    def spread(self, word: Any, nodes: Collection[int], hear: Hear) -> Replies:
        """Sends the word to these nodes, and merges their replies. `hear` takes it for this node."""
        others = [node for node in nodes if node != self.me]
        reachable = list(filter(self.is_reachable, others))
        branches = [self._senders.submit(self._pass_on, word, half) for half in halves(reachable)]
        replies = Replies(silent=frozenset(others).difference(reachable))
        try:
            replies |= hear(word) if self.me in nodes else Replies()
        except Exception:
            log.exception("failed to take in %s", type(word).__name__)
            replies |= Replies(silent=frozenset([self.me]))
        for branch in branches:
            replies |= branch.result()
        return replies

    def relay(self, spread: Spread, hear: Hear) -> Replies:
        return self.spread(spread.word, [self.me, *spread.onward], hear)

    def _pass_on(self, word: Any, nodes: Sequence[int]) -> Replies:
        for place, node in enumerate(nodes):
            answer = self.ask(node, Spread(word, list(nodes[place + 1 :])))
            if isinstance(answer, Replies):
                return answer | Replies(silent=frozenset(nodes[:place]))
        return Replies(silent=frozenset(nodes))
