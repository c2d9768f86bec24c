"""The agent's part in protocol.py: it passes this node's changes on, and renews its shims' lease."""

import logging
import time

from milkweed.abi.layout import LEASE_MS
from milkweed.abi.session import SessionDirectory, now_ms
from milkweed.base.threads import start_thread
from milkweed.catalog import Catalog
from milkweed.coherence.fences import Fences
from milkweed.coherence.protocol import EVERYWHERE, is_known_everywhere, marks_for, parse_notes
from milkweed.coherence.writes import fence_everyone
from milkweed.errors import Warn
from milkweed.pool import PeerLostError, Peers
from milkweed.pool.messages import Changed

BATCH = 100_000
RENEW_SECONDS = 1.0
log = logging.getLogger(__name__)


class Keeper:
    def __init__(
        self,
        session: SessionDirectory,
        catalog: Catalog,
        peers: Peers,
        fences: Fences | None,
        warn: Warn,
    ) -> None:
        self._session, self._state, self._warn = session, session.state, warn
        self._catalog, self._peers, self._fences = catalog, peers, fences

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

    def hear(self, changed: Changed) -> None:
        for entry, mark in changed.marks:
            if entry < len(self._catalog.entries):
                self._catalog.mark(entry, mark)

    def _tell_or_fence(self, marks: list[tuple[int, int]]) -> None:
        if not self._fences:
            return
        message = Changed(self._catalog.id, self._peers.me, marks)

        def tell(node: int) -> bool:
            try:
                self._peers.call(node, message)
            except (PeerLostError, OSError):
                return False
            return True

        others = self._peers.others
        told = self._peers.at_once(tell, others)
        unreached = [node for node, heard in zip(others, told, strict=True) if not heard]
        if unreached:
            log.warning("nodes %s cannot be told of a change, and are fenced", unreached)
        self._fences.raise_against(unreached)

    def start_lease(self) -> None:
        def keep() -> None:
            while self._renew():
                time.sleep(RENEW_SECONDS)

        self._renew()
        start_thread(keep)

    def _renew(self) -> bool:
        """Returns False once the lease is over for good."""
        looked_at = now_ms()
        try:
            if not self._session.is_in_place():
                fence_everyone(self._session)
                return self._end_for_good(f"{self._session.path} was deleted")
            if self._fences and self._fences.stop_us():
                return self._end_for_good(
                    "the job changed its dataset while some nodes were out of touch"
                )
        except OSError:
            return True
        self._state.lease_until = looked_at + LEASE_MS
        return True

    def _end_for_good(self, reason: str) -> bool:
        self._state.lease_until = 0
        self._warn(reason, fallback="this node reads from the source from now on")
        return False
