"""Renews the lease under which this node's shims use the cache.

Either of two proofs that no change has passed this node by will do: the word of its parent in the job
(promises.py), or no fence in the directory. Each has a thread, so that one that hangs does not hold up
the other.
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

RENEW_SECONDS = 0.5
RUNNING_OUT_MS, LOOK_SECONDS = 1_500, 0.2  # with this little left, the parent's word is not coming
TOP_LOOK_MS = 700


def hold_lease_alone(state: Session) -> None:
    """For a job with no other node that this one can know of. A hung agent still loses it."""

    def renew() -> None:
        state.lease_until = now_ms() + LEASE_MS

    def keep_renewing() -> None:
        while True:
            time.sleep(LEASE_MS / 4000)
            renew()

    renew()
    start_thread(keep_renewing)


class Lease:
    def __init__(self, state: Session, promises: Promises, fences: Fences, warn: Warn) -> None:
        self._state, self._promises, self._fences, self._warn = state, promises, fences, warn
        self._has_ended = False
        self._looked_at = 0
        self._lock = threading.Lock()

    def start(self, was_live: bool) -> None:
        """The first lease needs a look of our own: another node may not know that we lack a permit."""
        if not was_live:
            self._look()
            if self._fences.relies_on_promises:
                self._extend(self._promises.until())
        start_thread(self._keep_looking)
        start_thread(self._keep_asking)
        self._fences.keep_ours_fresh()

    def _end(self, reason: str) -> None:
        with self._lock:
            self._has_ended, self._state.lease_until = True, 0
        self._fences.has_stopped_us = True
        if not self._state.closed:  # a node that leaves removes its own permit
            self._warn(reason, fallback="this node reads from the source from now on")

    def _keep_asking(self) -> None:
        while not self._has_ended:
            self._extend(self._promises.until())
            time.sleep(RENEW_SECONDS)

    def _keep_looking(self) -> None:
        while not self._has_ended:
            time.sleep(LOOK_SECONDS)
            is_due = now_ms() - self._looked_at > TOP_LOOK_MS and self._promises.is_on_top()
            if is_due or self._state.lease_until - now_ms() < RUNNING_OUT_MS:
                self._look()

    def _look(self) -> None:
        self._looked_at = now_ms()
        with suppress(OSError):
            try:
                clear_as_of = self._fences.clear_as_of()
            except FencedError as error:
                clear_as_of = 0
                self._end(str(error))
            self._promises.note_look(clear_as_of)
            self._extend(clear_as_of and clear_as_of + LEASE_MS)
        if self._fences.why_waiting:
            self._warn(self._fences.why_waiting)

    def _extend(self, until: int) -> None:
        with self._lock:
            if not self._has_ended:
                self._state.lease_until = max(self._state.lease_until, until)
