"""Passes the catalog down a binary tree, part by part, so that no node sends it more than twice."""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from milkweed.abi.layout import Status
from milkweed.abi.transfer_errors import TransferError
from milkweed.errors import CannotCacheError
from milkweed.pool.membership import Membership
from milkweed.pool.messages import CatalogPart, GetCatalog, NoCatalog
from milkweed.pool.peers import PeerLostError, Peers

PART_SIZE = 2 << 20
LONG_POLL_SECONDS = 1.0


def nodes_to_ask(membership: Membership) -> list[int]:
    """This node's ancestors, the others before it, and those after it that have a catalog. None of
    them ever waits for it."""
    me = membership.me
    mates = [member for member in membership.of_our_job() if member.paths == me.paths]
    node = place = next(
        (at for at, mate in enumerate(mates) if mate.token == me.token), 0
    )  # or it has left
    ancestors = []
    while node:
        ancestors.append(mates[node := (node - 1) // 2])
    others = (*mates[:place], *(member for member in mates[place + 1 :] if member.catalog))
    return list(dict.fromkeys(member.token for member in (*ancestors, *others)))


class CatalogRelay:
    def __init__(self) -> None:
        self._descriptor = -1
        self._catalog = self._size = self._present = 0
        self._failure: NoCatalog | None = None
        self._given_up = False
        self._arrival = threading.Condition()

    def offer(self, path: Path, catalog: int, size: int, present: int) -> None:
        with self._arrival:
            if self._descriptor >= 0:
                os.close(self._descriptor)
            self._descriptor = os.open(path, os.O_RDONLY)
            self._catalog, self._size, self._present = catalog, size, present
            self._arrival.notify_all()

    def fail(self, reason: str) -> None:
        """The scan would end the same way on any node, so none need try."""
        with self._arrival:
            self._failure = NoCatalog(reason)
            self._arrival.notify_all()

    def give_up(self) -> None:
        """Those who ask here must go on to another node."""
        with self._arrival:
            self._given_up = True
            self._arrival.notify_all()

    def answer(self, offset: int) -> CatalogPart | NoCatalog | None:
        with self._arrival:
            if self._given_up and not self._failure:
                raise TransferError(Status.REFUSED)
            self._arrival.wait_for(
                lambda: self._failure or self._present > offset, LONG_POLL_SECONDS
            )
            if self._failure or not self._present or self._present <= offset < self._size:
                return self._failure
            size = max(min(PART_SIZE, self._present - offset), 0)
            return CatalogPart(self._catalog, self._size, os.pread(self._descriptor, size, offset))

    def receive(
        self, peers: Peers, nodes: Iterable[int], fresh_file: Callable[[int], Path]
    ) -> bool:
        """Returns False if every node that could have it is lost: the scan is then ours to do."""
        for node in nodes:
            with suppress(PeerLostError):
                self._receive_from(peers, node, fresh_file)
                return True
        return False

    def _receive_from(self, peers: Peers, node: int, fresh_file: Callable[[int], Path]) -> None:
        first = part = self._await_part(peers, node, 0)
        with open(path := fresh_file(first.size), "wb") as file:
            while part.catalog == first.catalog:
                file.write(part.content)
                file.flush()
                self.offer(path, first.catalog, first.size, file.tell())
                if file.tell() >= first.size:
                    return
                part = self._await_part(peers, node, file.tell())
        # That node lost the one that it was asking, and now has another scan.
        self._receive_from(peers, node, fresh_file)

    def _await_part(self, peers: Peers, node: int, offset: int) -> CatalogPart:
        while not isinstance(part := peers.call(node, GetCatalog(offset)), CatalogPart):
            if isinstance(part, NoCatalog):
                self.fail(part.reason)
                raise CannotCacheError(part.reason)
        return part
