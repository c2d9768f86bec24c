"""How a healthy job renews its leases with next to no calls on its directory.

The nodes with one catalog make a binary tree, the oldest on top. That one looks for fences on behalf
of all, and each of the others asks its parent for what is left of its lease. The answer is 0 unless
both have been told of the same fences.

If the directory does not answer, the top node gathers *promises* up the tree instead. A node promises,
for one lease from now, that none of its changes will end without every node in the tree having heard.
It keeps that by waiting longer than a lease after it fences any of them.

Times travel as time left, counted from when the asker asked: clocks need not agree.
"""

import threading
from collections.abc import Sequence

from milkweed.abi.layout import LEASE_MS, Session
from milkweed.abi.session import now_ms
from milkweed.coherence.fences import Fences
from milkweed.coherence.ties import Ties
from milkweed.pool import Membership, Peers
from milkweed.pool.messages import Promise

FRESH_MS = LEASE_MS - 1_000  # with this much left, an answer is not worth asking for again
RETRY_MS = 500  # or else every node's question would go all the way up while the top has no answer


class Promises:
    def __init__(
        self, state: Session, membership: Membership, peers: Peers, ties: Ties, fences: Fences
    ) -> None:
        self._state, self._membership, self._peers = state, membership, peers
        self._ties, self._fences = ties, fences
        self.has_told_all = False  # of the changes made before the agent was up
        self._has_seen_a_fence = False
        self._until = self._next_try = 0
        self._lock = threading.Lock()

    def is_on_top(self) -> bool:
        return self._tree()[0] == self._peers.me

    def note_look(self, clear_as_of: int) -> None:
        """Of this node's own, in the directory; 0 if it has found a fence."""
        self._has_seen_a_fence = not clear_as_of
        self._until = max(self._until, clear_as_of and clear_as_of + LEASE_MS)

    def until(self) -> int:
        """How long this node may use its cache."""
        with self._lock:
            is_due = self._until - now_ms() < FRESH_MS and now_ms() >= self._next_try
            if is_due and not self._is_stopped():
                tree, until = self._tree(), 0
                if place := tree.index(self._peers.me):
                    until = self._ask(tree[(place - 1) // 2], None)
                elif self._can_ask_all():
                    until = self._of_subtree(tree)
                self._until = max(self._until, until)
                self._next_try = 0 if until > now_ms() else now_ms() + RETRY_MS
            return self._until

    def answer(self, asked: Promise) -> int:
        if asked.tree is None:
            until = self.until()
        else:
            until = self._of_subtree(tree) if hash(tree := self._tree()) == asked.tree else 0
        # Compared last: the time may come from a look that passed a fence which is new to the asker.
        return max(until - now_ms(), 0) if asked.fences == self._ties.digest_of_fences() else 0

    def _is_stopped(self) -> bool:
        """By a fence that it has been told of. The writer may then pass it by."""
        return any(self._peers.me in nodes for nodes in self._ties.fences.values())

    def _can_ask_all(self) -> bool:
        """A node that is taken for dead may only be cut off, and has promised nothing."""
        catalog = self._membership.me.catalog
        has_lost_one = any(m.is_dead and m.catalog == catalog for m in self._membership.all())
        return not has_lost_one and self._fences.has_all_nodes()

    def _tree(self) -> tuple[int, ...]:
        me = self._membership.me
        mates = [m for m in self._membership.all() if m.catalog == me.catalog and m.is_live]
        return tuple(member.token for member in sorted({me, *mates}, key=lambda each: each.age))

    def _of_subtree(self, tree: Sequence[int]) -> int:
        until, place = now_ms() + LEASE_MS, tree.index(self._peers.me)
        is_fenced = self._has_seen_a_fence or self._is_stopped()
        if self._state.fences_all or is_fenced or not self.has_told_all:
            return 0
        for child in tree[2 * place + 1 : 2 * place + 3]:
            until = min(until, self._ask(child, hash(tree)))
        return until

    def _ask(self, node: int, tree: int | None) -> int:
        asked_at = now_ms()
        question = Promise(self._membership.me.catalog, self._ties.digest_of_fences(), tree)
        left = self._peers.ask_once(node, question)
        return asked_at + min(left, LEASE_MS) if isinstance(left, int) and left else 0
