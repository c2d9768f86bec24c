"""Calls to the other agents, and this node's own opinion of which are lost."""

import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from milkweed.abi import pump
from milkweed.abi.layout import MAX_PEERS, SMALL_FILE, Reply, Request, Status, View, Want
from milkweed.abi.transfer_errors import TransferError
from milkweed.base.threads import KeyedLock, Workers, start_thread
from milkweed.pool.meeting import HasPoolKey
from milkweed.pool.membership import Membership
from milkweed.pool.messages import Answer, Message, Ping, Placing
from milkweed.pool.wire import SILENCE, dial, exchange, set_patience

RESTART_SECONDS = 2.0  # a dead agent is usually back by then, with all that it held
PROBE_SECONDS = 1.0
REVIVE_SECONDS = 2.0
DEAD_SECONDS = 30.0  # After this much silence, the whole pool is told that a node is dead.

Item = TypeVar("Item")
Result = TypeVar("Result")
log = logging.getLogger(__name__)


class PeerLostError(Exception):
    pass


class Peers:
    """Calls other nodes by their ids. The pump knows them by small numbers."""

    def __init__(self, membership: Membership, key_owner: HasPoolKey | None) -> None:
        """With no `key_owner`, this node meets nobody."""
        self._membership, self._key_owner = membership, key_owner
        self.me = membership.me.node_id
        self.on_window_result: Callable[[bool], None] = lambda pays: None
        self._workers = Workers(32)
        self._awaited: list[int] = []  # pieces that we are fetching, once for each thread
        self._heard_at: dict[int, float] = {}
        self._silent_since: dict[int, float] = {}
        self._declared_dead: set[int] = set()
        self._numbers: dict[int, int] = {}
        self._next_number = itertools.cycle(range(MAX_PEERS))
        self._lock, self._probing = threading.Lock(), KeyedLock()
        if key_owner:
            start_thread(self._watch_over_the_lost)

    @property
    def pool_key(self) -> bytes:
        return self._key_owner.pool_key if self._key_owner else b""

    @property
    def job(self) -> int:
        return self._membership.me.job

    def number_of(self, node: int) -> int:
        if (number := self._numbers.get(node)) is not None:
            return number
        with self._lock:
            taken = set(self._numbers.values())
            return self._numbers.setdefault(
                node, next(n for n in self._next_number if n not in taken)
            )

    def node_numbered(self, number: int) -> int | None:
        with self._lock:
            return next((node for node, its in self._numbers.items() if its == number), None)

    def call(self, node: int, message: Message) -> Answer:
        try:
            return self._use(node, lambda connection: exchange(connection, message))
        except TransferError:
            if isinstance(message, Placing):  # it is told again when it is back
                self.lose(node, "it has refused a message")
            raise PeerLostError from None

    def ask_once(self, node: int, message: Message) -> Answer:
        """Asks a question that can go unanswered. A failure gives None, and marks nobody as lost."""
        with suppress(TransferError, OSError):
            if self._membership.is_reachable(node):
                if (connection := pump.take_connection(self.number_of(node))) < 0:
                    connection = self._dial(node)
                return self._use_connection(node, connection, lambda each: exchange(each, message))
        return None

    def fetch(self, node: int, view: View, request: Request, to: int, at: int) -> int:
        """Writes a piece, or a range of it, into a descriptor at an offset. Returns its checksum.

        Raises PeerLostError, or TransferError with the peer's answer.
        """
        reply = Reply()

        def transfer(connection: int) -> None:
            pump.raise_for(pump.fetch(view, connection, request, to, at, reply))

        self._awaited.append(request.piece)
        try:
            self._use(node, transfer)
        except TransferError as error:
            if error.status != Status.DAMAGED:
                raise
            log.warning("piece %d came damaged from node %x", request.piece, node)
            request.flags |= Want.RECHECKED
            self._use(node, transfer)
        finally:
            self._awaited.remove(request.piece)
        if request.flags & Want.AS_ARBITER and request.length < SMALL_FILE:
            self.on_window_result(bool(reply.window_pays))
        return int(reply.checksum)

    def is_fetching(self, piece: int) -> bool:
        return piece in self._awaited

    def at_once(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return self._workers.map(work, items)

    def _dial(self, node: int, seconds: float = SILENCE) -> int:
        if not (member := self._membership.get(node)):
            raise TransferError(Status.CLOSED)
        return dial(member.address, self.pool_key, seconds)

    def _use(self, node: int, action: Callable[[int], Result]) -> Result:
        give_up_at = None
        while self._membership.is_reachable(node):
            connection = pump.take_connection(self.number_of(node))
            was_idle = connection >= 0
            try:
                return self._use_connection(
                    node, connection if was_idle else self._dial(node), action
                )
            except TransferError as error:
                if error.status == Status.SILENT:
                    self.lose(node, "it has gone silent")
                elif error.status != Status.CLOSED:
                    raise
                elif not was_idle:
                    give_up_at = give_up_at or time.monotonic() + RESTART_SECONDS
                    if time.monotonic() > give_up_at:
                        self.lose(node, "its agent is gone")
                        self._declare_dead(node)
                    time.sleep(0.05)
        raise PeerLostError

    def _use_connection(
        self, node: int, connection: int, action: Callable[[int], Result]
    ) -> Result:
        reusable = False
        try:
            result = action(connection)
            reusable = True
            return result
        except TransferError as error:
            reusable = error.status < Status.CLOSED
            raise
        finally:
            if reusable:
                self._heard_at[node] = time.monotonic()
                pump.keep_connection(self.number_of(node), connection)
            else:
                os.close(connection)

    # Losses

    def check(self, node: int) -> None:
        """Pings a node that another has lost, since that other may be the one that is cut off."""
        with self._probing(node):
            heard_lately = time.monotonic() - self._heard_at.get(node, 0) < PROBE_SECONDS
            is_in_doubt = node != self.me and self._membership.is_reachable(node)
            if is_in_doubt and not heard_lately and not self._ping(node):
                self.lose(node, "it does not answer")

    def _ping(self, node: int) -> bool:
        def ping(connection: int) -> None:
            set_patience(connection, PROBE_SECONDS)
            try:
                exchange(connection, Ping())
            finally:
                set_patience(connection, SILENCE)

        try:
            self._use_connection(node, self._dial(node, PROBE_SECONDS), ping)
        except TransferError:
            return False
        except OSError:  # our own lack of descriptors says nothing of the peer
            return node not in self._membership.lost
        return True

    def lose(self, node: int, why: str) -> None:
        if self._membership.is_reachable(node) and self._membership.set_lost(node, True):
            member = self._membership.get(node)
            log.warning("lost node %x at %s: %s", node, member and member.address.host, why)
            self._hang_up(node)

    def _hang_up(self, node: int) -> None:
        while (connection := pump.take_connection(self.number_of(node))) >= 0:
            os.close(connection)

    def _declare_dead(self, node: int) -> None:
        """Tells the pool, only once: a node that denies it is one that we alone cannot reach."""
        if node not in self._declared_dead:
            self._declared_dead.add(node)
            with self._membership.roster() as roster:
                roster.declare_dead(node)

    def _watch_over_the_lost(self) -> None:
        while True:
            time.sleep(REVIVE_SECONDS)
            self._forget_the_gone()
            lost = sorted(self._membership.lost)
            for node, answers in zip(lost, self.at_once(self._ping, lost), strict=True):
                if answers:
                    self._silent_since.pop(node, None)
                    self._membership.set_lost(node, False)
                    log.info("node %x is back", node)
                elif self._is_silent_for_good(node):
                    self._declare_dead(node)

    def _is_silent_for_good(self, node: int) -> bool:
        """Returns whether it has long been silent while others answer. A refusal is no silence."""
        now = time.monotonic()
        since = max(self._silent_since.setdefault(node, now), self._heard_at.get(node, 0))
        last_heard = max(list(self._heard_at.values()), default=0)
        return now - since > DEAD_SECONDS and now - last_heard < REVIVE_SECONDS

    def _forget_the_gone(self) -> None:
        for node in {*list(self._numbers), *self._membership.lost}:
            if not (member := self._membership.get(node)) or not member.is_live:
                self._hang_up(node)
                self._membership.set_lost(node, False)
                with self._lock:
                    for table in (self._numbers, self._heard_at, self._silent_since):
                        table.pop(node, None)
