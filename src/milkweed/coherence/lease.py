"""Renews the lease under which this node's shims use the cache.

Either of two proofs that no change has passed this node by will do: every node's promise, or no fence
in the pool's directory. Each has a thread, so that one that hangs does not hold up the other.
"""

import threading
import time
from contextlib import suppress

from milkweed.abi.layout import LEASE_MS, Session
from milkweed.abi.session import now_ms
from milkweed.base.threads import start_thread
from milkweed.coherence.fences import FencedError, Fences
from milkweed.coherence.promises import Promises
from milkweed.errors import Warn

RENEW_SECONDS = 1.0
RUNNING_OUT_MS, LOOK_SECONDS = 2_000, 0.2  # with this little left, the promises are not coming
SHOW_LIFE_MS = 300_000


class Lease:
    def __init__(
        self, state: Session, promises: Promises, fences: Fences | None, warn: Warn
    ) -> None:
        """Without `fences`, the job has no other node that this one can know of."""
        self._state, self._promises, self._fences, self._warn = state, promises, fences, warn
        self._has_ended = False
        self._lock = threading.Lock()

    def start(self) -> None:
        self._renew_by_promises()
        if self._fences:
            self._renew_by_directory(self._fences)
            start_thread(self._keep_looking, self._fences)
        start_thread(self._keep_asking)

    def end(self, reason: str) -> None:
        with self._lock:
            self._has_ended, self._state.lease_until = True, 0
        self._warn(reason, fallback="this node reads from the source from now on")

    def _keep_asking(self) -> None:
        while not self._has_ended:
            time.sleep(RENEW_SECONDS)
            self._renew_by_promises()

    def _keep_looking(self, fences: Fences) -> None:
        shown_at = now_ms()
        while not self._has_ended:
            time.sleep(LOOK_SECONDS)
            self._renew_by_directory(fences)
            if now_ms() - shown_at > SHOW_LIFE_MS:
                shown_at = now_ms()
                fences.show_life()

    def _renew_by_promises(self) -> None:
        self._extend(self._promises.of_all() if self._fences else now_ms() + LEASE_MS)

    def _renew_by_directory(self, fences: Fences) -> None:
        if self._state.lease_until - now_ms() > RUNNING_OUT_MS:
            return
        with suppress(OSError):
            try:
                self._extend(fences.clear_as_of() + LEASE_MS)
            except FencedError as error:
                self.end(str(error))

    def _extend(self, until: int) -> None:
        with self._lock:
            if not self._has_ended:
                self._state.lease_until = max(self._state.lease_until, until)
