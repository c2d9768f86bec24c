"""Passes this node's changes on, takes the others', and admits newcomers, by protocol.py's rules."""

import logging
import os
import threading
import zlib
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from milkweed.abi.layout import Mark, Status
from milkweed.abi.transfer_errors import TransferError
from milkweed.catalog import Catalog
from milkweed.coherence.fences import Fences
from milkweed.coherence.protocol import EVERYWHERE, is_known_everywhere, marks_for, parse_notes
from milkweed.coherence.ties import Ties
from milkweed.pool import Member, Membership, PeerLostError, Peers, Stage
from milkweed.pool.messages import Admit, Admitted, Changed

BATCH = 100_000
log = logging.getLogger(__name__)

Marks = list[tuple[int, int]]


def seek_admission(
    catalog: Catalog, nodes: Iterable[int], membership: Membership, peers: Peers, ties: Ties
) -> NDArray[np.uint8] | None:
    """Returns the job's marks so far, or None if no node can give them."""
    for node in nodes:
        with suppress(PeerLostError):
            answer = peers.call(node, Admit(catalog.id, membership.me))
            if isinstance(answer, Admitted) and (admitter := membership.get(node)):
                ties.begin(answer.earlier_fences)
                ties.add_neighbour(admitter)
                ties.add_fences(answer.fences)
                return np.frombuffer(zlib.decompress(answer.marks), np.uint8)
    return None


class Changes:
    def __init__(
        self,
        catalog: Catalog,
        membership: Membership,
        peers: Peers,
        ties: Ties,
        fences: Fences | None,
    ) -> None:
        """Without `fences`, the job has no other node that this one can know of."""
        self._catalog, self._membership, self._peers = catalog, membership, peers
        self._ties, self._fences = ties, fences
        self._fenced: set[int] = set()  # nodes that need not be told any more
        self._stops_strangers = False  # a fence of ours stops any node that we have not heard of
        self._admitting, self._fencing = threading.Lock(), threading.Lock()

    def announce(self, notes: bytes) -> None:
        """Returns when no node can serve the old state. Raises OSError if that cannot be ensured."""
        marks = []
        for note in parse_notes(notes):
            for entry, mark in marks_for(note, self._catalog):
                if not is_known_everywhere(self._catalog.marks[entry], mark):
                    self._catalog.mark(entry, mark)
                    marks.append((entry, int(mark)))
        for start in range(0, len(marks), BATCH):
            if self._tell_or_fence(batch := marks[start : start + BATCH]):
                for entry, mark in batch:
                    self._catalog.mark(entry, EVERYWHERE[mark])

    def hear(self, changed: Changed) -> list[Member]:
        with self._admitting:
            for entry, mark in changed.marks:
                if entry < len(self._catalog.entries):
                    self._catalog.mark(entry, mark)
            self._ties.add_fences(changed.fences)
            return self._ties.neighbours

    def admit(self, member: Member) -> Admitted:
        if self._fences and self._fences.has_stopped_us:
            raise TransferError(Status.REFUSED)  # our marks may be short
        self._membership.merge([member])
        with self._admitting:
            self._ties.add_neighbour(member)
            marks, fences = self._catalog.marks & (Mark.ALTERED | Mark.GONE), self._ties.fences
        return Admitted(zlib.compress(marks.data, 1), fences, self._ties.earlier_fences)

    def _tell_or_fence(self, marks: Marks) -> bool:
        """Returns whether that also holds for nodes that are still to come."""
        if not self._fences:
            return True
        _, untold = self._tell_all(marks, {})
        with self._fencing:
            if not self._stops_strangers or untold - self._fenced:
                self._fence(marks, untold | self._fenced, self._fences)
            return self._stops_strangers

    def _fence(self, marks: Marks, against: set[int], fences: Fences) -> None:
        """A fence stops whoever has not been told of it. That covers nodes with another catalog, and
        any that a lost node has admitted."""
        while True:
            name = f"fence.{self._peers.me}.{os.urandom(4).hex()}"
            fence = {name: sorted(against)}
            told, untold = self._tell_all(marks, fence)
            if untold <= against:
                break
            against |= untold
        in_doubt = [node for node in against - self._fenced if not self._has_left(node)]
        if in_doubt:
            log.warning("%d nodes cannot be told of a change, and are fenced", len(in_doubt))
        self._stops_strangers = fences.raise_fence(
            name, in_doubt, told, tell_again=lambda: self._tell_all(marks, fence)[0]
        )
        self._fenced = against

    def _has_left(self, node: int) -> bool:
        member = self._membership.get(node)
        return bool(member and member.stage == Stage.LEFT)

    def _tell_all(self, marks: Marks, fences: dict[str, list[int]]) -> tuple[set[int], set[int]]:
        """Returns the nodes that have heard, and those that have not."""
        message = Changed(self._catalog.id, marks, fences)

        def tell(node: int) -> list[Member] | None:
            with suppress(PeerLostError, OSError):
                if isinstance(answer := self._peers.call(node, message), list):
                    return answer
            return None

        told, untold = {self._peers.me}, set[int]()
        named = self.hear(message)
        named += (each for each in self._membership.all() if each.catalog == self._catalog.id)
        while nodes := list({member.token for member in named} - told - untold):
            self._membership.merge(named)
            named = []
            for node, answer in zip(nodes, self._peers.at_once(tell, nodes), strict=True):
                (untold if answer is None else told).add(node)
                named += answer or ()
        return told, untold
