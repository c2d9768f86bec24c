"""The shims use the cache only while their lease runs, and this renews it."""

import os
import time
from pathlib import Path

from milkweed.errors import Warn
from milkweed.layout import LEASE_MS
from milkweed.pool.fence import Fences, leave_sign
from milkweed.session import SessionDirectory, now_ms

RENEW_SECONDS = 1.0


class Lease:
    def __init__(self, session: SessionDirectory, fences: Fences | None, warn: Warn) -> None:
        self._session, self._fences, self._warn = session, fences, warn

    def keep(self) -> None:
        while self.renew():
            time.sleep(RENEW_SECONDS)

    def renew(self) -> bool:
        """Returns False once it is over for good."""
        looked_at = now_ms()
        try:
            if not self._session.is_in_place():
                fence_everyone(self._session)
                return self._end(f"{self._session.path} was deleted")
            if self._fences and self._fences.stop_us():
                return self._end("the job changed its dataset while some nodes were out of touch")
        except OSError:
            return True
        self._session.state.lease_until = looked_at + LEASE_MS
        return True

    def _end(self, reason: str) -> bool:
        self._session.state.lease_until = 0
        self._warn(reason, fallback="this node reads from the source from now on")
        return False


def fence_everyone(session: SessionDirectory) -> None:
    if session.state.fence:
        leave_sign(Path(os.fsdecode(session.state.fence)))
