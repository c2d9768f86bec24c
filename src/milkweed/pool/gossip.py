"""Trades news with this node's partners: at once if there is any, and each second in any case.

So a member that dies is soon missed by a partner, and the rest hear of it with no call of their own.
"""

import os
import time

from milkweed.abi.layout import Status
from milkweed.abi.transfer_errors import TransferError
from milkweed.base.threads import Workers, start_thread
from milkweed.pool.meeting import Contact
from milkweed.pool.membership import Membership
from milkweed.pool.messages import Ping
from milkweed.pool.peers import PeerLostError, Peers
from milkweed.pool.placement import NOBODY
from milkweed.pool.roster import Address, News, Roster
from milkweed.pool.wire import dial, exchange

POLL_SECONDS = 1.0
# Rounds of news are this far apart, times the logarithm of the pool's size.
GATHERING_SECONDS = 0.01
RETRY_SECONDS = 0.2


class Gossip:
    def __init__(self, membership: Membership, peers: Peers) -> None:
        self._membership, self._peers = membership, peers
        self._calling: set[int] = set()
        self._workers = Workers(32)

    def start(self) -> None:
        start_thread(self._keep_in_touch)

    def answer(self, news: News) -> News:
        with self._membership.roster() as roster:
            roster.hear(news)
            return roster.news_for(news.sender)

    def greet(self, contact: Contact, as_parent: bool) -> bool:
        """Returns whether it answered. Raises TimeoutError if it may only be paused."""
        membership = self._membership
        if not membership.is_reachable(contact.node_id):
            try:
                self._introduce_to(contact.address, contact.node_id)
            except PeerLostError:
                pass
            except TransferError as error:
                if error.status == Status.SILENT:
                    raise TimeoutError from None
        with membership.roster() as roster:
            if as_parent and contact.node_id in roster.live:
                roster.prefer_as_parent(contact.node_id)
            return contact.node_id in roster.live

    def greet_whoever_is_at(self, address: Address) -> bool:
        try:
            self._introduce_to(address, NOBODY)
        except (PeerLostError, TransferError, OSError):
            return False
        return True

    def _introduce_to(self, address: Address, node_id: int) -> None:
        connection = dial(address, self._peers.pool_key)
        try:
            news = self._membership.ask(lambda roster: roster.news_for(node_id))
            self._hear(exchange(connection, news))
        finally:
            os.close(connection)

    def flush(self, seconds: float = 1.0) -> None:
        """Waits until the partners know what this node knows now."""
        end = self._membership.ask(lambda roster: roster.end)
        self._membership.wait_for(lambda: not self._behind(end), seconds)

    def _behind(self, end: int | None = None) -> set[int]:
        def behind(roster: Roster) -> set[int]:
            partners = roster.partners(self._membership.lost)
            return {each for each in partners if not roster.has_heard(each, end or roster.end)}

        return self._membership.ask(behind)

    def _keep_in_touch(self) -> None:
        membership, next_poll = self._membership, 0.0
        while True:
            seconds = max(next_poll - time.monotonic(), 0)
            due = membership.wait_for(lambda: self._behind() - self._calling, seconds)
            if time.monotonic() >= next_poll:
                next_poll = time.monotonic() + POLL_SECONDS
                due = membership.ask(lambda roster: roster.partners(membership.lost))
                watched = membership.ask(lambda roster: roster.watched(membership.lost))
                if watched and watched not in due and watched not in self._calling:
                    self._calling.add(watched)
                    self._workers.submit(self._call, watched, False)
            for node_id in due - self._calling:
                self._calling.add(node_id)
                self._workers.submit(self._call, node_id)
            size = membership.ask(lambda roster: len(roster.live))
            time.sleep(GATHERING_SECONDS * (size // 4).bit_length())

    def _call(self, node_id: int, is_partner: bool = True) -> None:
        try:
            if is_partner:
                news = self._membership.ask(lambda roster: roster.news_for(node_id))
                self._hear(self._peers.call(node_id, news))
            else:
                self._peers.call(node_id, Ping())
        except (PeerLostError, OSError):
            time.sleep(RETRY_SECONDS)
        finally:
            with self._membership.roster():
                self._calling.discard(node_id)

    def _hear(self, answer: object) -> None:
        if not isinstance(answer, News):
            raise PeerLostError
        with self._membership.roster() as roster:
            roster.hear(answer)
