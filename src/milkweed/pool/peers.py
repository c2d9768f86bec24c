"""Calls to the other agents, and this node's own opinion of which are lost."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from milkweed.abi import pump
from milkweed.abi.layout import Reply, Request, Status, View, Want
from milkweed.abi.transfer_errors import TransferError
from milkweed.base.threads import KeyedLock, Workers, start_thread
from milkweed.pool.messages import AboutCatalog, Address, Answer, Message, Ping, Roster
from milkweed.pool.wire import SILENCE, dial, exchange, set_patience

RESTART_SECONDS = 2.0  # a dead agent is usually back by then, with all that it held
PROBE_SECONDS = 1.0
REVIVE_SECONDS = 2.0

Result = TypeVar("Result")
log = logging.getLogger(__name__)


class PeerLostError(Exception):
    pass


class Peers:
    def __init__(self, roster: Roster, me: int, key: bytes) -> None:
        self.roster, self.me, self._key = roster, me, key
        self.count, self.is_complete = len(roster.members), roster.complete
        self.others = [node for node in range(self.count) if node != me]
        self.lost: frozenset[int] = frozenset()
        self.on_change: Callable[[], None] = lambda: None
        self.on_window_verdict: Callable[[bool], None] = lambda pays: None  # an arbiter's
        self._workers = Workers(32)
        self._awaited: list[int] = []  # pieces that we are fetching, once for each thread
        self._strangers: set[int] = set()  # alive, but with another catalog or none
        self._heard_at: dict[int, float] = {}
        self._lock, self._probing = threading.Lock(), KeyedLock()
        if self.others:
            start_thread(self._revive_the_lost)

    def call(self, node: int, message: Message, patient: bool = True) -> Answer:
        """Unless `patient`, a node that is not listening is taken to have left, and is not lost."""
        try:
            return self._use(node, lambda connection: exchange(connection, message), patient)
        except TransferError as error:
            if error.status == Status.STRANGER:
                self._strangers.add(node)
                self.lose(node, "it does not share our catalog")
            elif isinstance(message, AboutCatalog):  # it is told again when it is back
                self.lose(node, "it has refused a message")
            raise PeerLostError from None

    def ask_once(self, node: int, message: Message) -> Answer:
        """For a question that can go unanswered: a failure gives None, and loses nobody."""
        with suppress(TransferError, OSError):
            if node not in self.lost:
                if (connection := pump.take_connection(node)) < 0:
                    connection = dial(self._address_of(node), self._key)
                return self._use_connection(node, connection, lambda each: exchange(each, message))
        return None

    def fetch(self, node: int, view: View, request: Request, to: int) -> int:
        """Write a piece, or a range of it, into a descriptor, and return its checksum.

        Raises PeerLostError, or TransferError with the peer's answer.
        """
        reply = Reply()

        def transfer(connection: int) -> None:
            pump.raise_for(pump.fetch(view, connection, request, to, reply))

        self._awaited.append(request.piece)
        try:
            self._use(node, transfer, patient=True)
        except TransferError as error:
            if error.status != Status.DAMAGED:
                raise
            log.warning("piece %d came damaged from node %d", request.piece, node)
            request.flags |= Want.RECHECKED
            self._use(node, transfer, patient=True)
        finally:
            self._awaited.remove(request.piece)
        if request.flags & Want.AS_ARBITER:
            self.on_window_verdict(bool(reply.window_pays))
        return int(reply.checksum)

    def is_fetching(self, piece: int) -> bool:
        return piece in self._awaited

    def at_once(self, work: Callable[[int], Result], nodes: Iterable[int]) -> list[Result]:
        return self._workers.map(work, nodes)

    def _address_of(self, node: int) -> Address:
        return self.roster.members[node].address

    def _use(self, node: int, action: Callable[[int], Result], patient: bool) -> Result:
        give_up_at = None
        while node not in self.lost:
            connection = pump.take_connection(node)
            was_idle = connection >= 0
            try:
                if not was_idle:
                    connection = dial(self._address_of(node), self._key)
                return self._use_connection(node, connection, action)
            except TransferError as error:
                if error.status == Status.SILENT:
                    self.lose(node, "it has gone silent")
                elif error.status != Status.CLOSED:
                    raise
                elif not was_idle:
                    give_up_at = give_up_at or time.monotonic() + RESTART_SECONDS
                    if not patient:
                        break
                    if time.monotonic() > give_up_at:
                        self.lose(node, "its agent is gone")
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
                pump.keep_connection(node, connection)
            else:
                os.close(connection)

    def check(self, node: int) -> None:
        """Somebody has lost this node. One node's word is not enough: it may be the one cut off."""
        with self._probing(node):
            heard_lately = time.monotonic() - self._heard_at.get(node, 0) < PROBE_SECONDS
            if (
                node != self.me
                and node not in self.lost
                and not heard_lately
                and not self._ping(node)
            ):
                self.lose(node, "it does not answer")

    def _ping(self, node: int) -> bool:
        try:
            connection = dial(self._address_of(node), self._key, PROBE_SECONDS)

            def ping(connection: int) -> None:
                set_patience(connection, PROBE_SECONDS)
                exchange(connection, Ping())
                set_patience(connection, SILENCE)

            self._use_connection(node, connection, ping)
        except TransferError:
            return False
        except OSError:  # our own lack of descriptors says nothing of the peer
            return node not in self.lost
        return True

    def lose(self, node: int, why: str) -> None:
        with self._lock:
            if node in self.lost:
                return
            self.lost |= {node}
        log.warning("lost node %d at %s: %s", node, self._address_of(node).host, why)
        while (connection := pump.take_connection(node)) >= 0:
            os.close(connection)
        self.on_change()

    def _revive_the_lost(self) -> None:
        while True:
            time.sleep(REVIVE_SECONDS)
            candidates = sorted(self.lost - self._strangers)
            answers = self.at_once(self._ping, candidates)
            if back := {node for node, alive in zip(candidates, answers, strict=True) if alive}:
                with self._lock:
                    self.lost -= back
                log.info("nodes %s are back", sorted(back))
                self.on_change()
