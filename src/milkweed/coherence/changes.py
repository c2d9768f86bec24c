"""Passes this node's changes on, and takes the other nodes', by the rules of protocol.py."""

import logging

from milkweed.abi.layout import Session
from milkweed.catalog import Catalog
from milkweed.coherence.fences import Fences
from milkweed.coherence.protocol import EVERYWHERE, is_known_everywhere, marks_for, parse_notes
from milkweed.pool import PeerLostError, Peers
from milkweed.pool.messages import Answer, Changed

BATCH = 100_000
log = logging.getLogger(__name__)


class Changes:
    def __init__(
        self, state: Session, catalog: Catalog, peers: Peers, fences: Fences | None
    ) -> None:
        self._state, self._catalog, self._peers, self._fences = state, catalog, peers, fences
        # Set before `fencing` is read, and read after it is set when a node comes late. So either the
        # writer hears of that node, or that node hears of the change.
        self.has_seen_a_change = False

    def announce(self, notes: bytes) -> None:
        """Returns when no node can serve the old state. Raises OSError if that cannot be ensured."""
        marks = []
        for note in parse_notes(notes):
            for entry, mark in marks_for(note, self._catalog):
                if not is_known_everywhere(self._catalog.marks[entry], mark):
                    self._catalog.mark(entry, mark)
                    marks.append((entry, int(mark)))
        for start in range(0, len(marks), BATCH):
            self._tell_or_fence(marks[start : start + BATCH])
        for entry, mark in marks:
            self._catalog.mark(entry, EVERYWHERE[mark])

    def hear(self, changed: Changed) -> int:
        """Returns whether there may be nodes that the writer does not know of."""
        self.has_seen_a_change = True
        for entry, mark in changed.marks:
            if entry < len(self._catalog.entries):
                self._catalog.mark(entry, mark)
        return int(self._state.fencing)

    def _tell_or_fence(self, marks: list[tuple[int, int]]) -> None:
        if not self._fences:
            return
        message = Changed(self._catalog.id, self._peers.me, marks)

        def tell(node: int) -> Answer:
            try:
                return self._peers.call(node, message)
            except (PeerLostError, OSError):
                return None

        self.has_seen_a_change = True
        others = self._peers.others
        answers = self._peers.at_once(tell, others)
        unreached = [node for node, answer in zip(others, answers, strict=True) if answer is None]
        if unreached:
            log.warning("nodes %s cannot be told of a change, and are fenced", unreached)
        self._fences.raise_against(unreached, any(answers) or bool(self._state.fencing))
