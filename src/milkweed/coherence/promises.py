"""How a healthy pool renews its leases with no help from its directory.

A node that has fenced nobody promises, for one lease from now, that none of its changes will end
without every node having heard. It keeps that promise by waiting longer than a lease after it first
fences anybody. A node that has the promise of all can use its cache.

Node 0 gathers the promises up a binary tree, and the sum comes down the same tree, so each node talks
to three others. They travel as time left, counted from when the asker asked: clocks need not agree.
"""

import threading

from milkweed.abi.layout import LEASE_MS, Session
from milkweed.abi.session import now_ms
from milkweed.pool import Peers
from milkweed.pool.messages import Promise

FRESH_MS = LEASE_MS - 500  # with this much left, an answer is not worth asking for again
RETRY_MS = 1_000  # or else every node's question would go all the way up while one node is lost


class Promises:
    def __init__(self, peers: Peers, state: Session) -> None:
        self._peers, self._state = peers, state
        self.has_told_all = False  # of the changes made before the agent was up
        self._until = self._next_try = 0
        self._lock = threading.Lock()

    def of_all(self) -> int:
        """Until when every node has promised."""
        with self._lock:
            if self._until - now_ms() < FRESH_MS and now_ms() >= self._next_try:
                me = self._peers.me
                until = self._ask((me - 1) // 2, whole_pool=True) if me else self._of_subtree()
                self._until = max(self._until, until)
                self._next_try = 0 if until > now_ms() else now_ms() + RETRY_MS
            return self._until

    def answer(self, asked: Promise) -> int:
        until = self.of_all() if asked.whole_pool else self._of_subtree()
        return max(until - now_ms(), 0)

    def _of_subtree(self) -> int:
        until, me = now_ms() + LEASE_MS, self._peers.me
        if self._state.fencing or not self.has_told_all or not self._peers.is_complete:
            return 0
        for child in range(2 * me + 1, min(2 * me + 3, self._peers.count)):
            until = min(until, self._ask(child, whole_pool=False))
        return until

    def _ask(self, node: int, whole_pool: bool) -> int:
        asked_at = now_ms()
        left = self._peers.ask_once(node, Promise(whole_pool))
        return asked_at + min(left, LEASE_MS) if isinstance(left, int) else 0
