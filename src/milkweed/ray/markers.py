"""How a Ray worker finds its node's session, and what it does until there is one.

On a new node, tasks start before the agent host has made the session. Their shims wait for it when they
come to a dataset (native/shim/arrival.c). Meanwhile the two talk by *markers*, which lie beside it.

A change waits for ARRIVAL_MS. If there is still no session, the shim leaves CHANGED and pauses for
the length of a lease. The agent host reports that marker, and from then on no node has a lease.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from milkweed.abi.libraries import library, preloads_for
from milkweed.abi.session import HOMES, now_ms
from milkweed.base.files import private_paths
from milkweed.config import split_dataset
from milkweed.run.auditing import ROOM_FOR_JEMALLOC

ARRIVAL_MS = 60_000  # Ray may have to install the job's packages on a new node first
# Markers stay this long after the block, for the tasks that still have its variables.
KEPT_SECONDS = 24 * 3600


class Marker(StrEnum):
    WANTED = "wanted"  # a shim began to wait
    CHANGED = "changed"  # a shim has changed a dataset, with nobody to tell
    NONE = "none"  # the agent host will make no session, but still reports
    OVER = "over"  # the `with` block has ended


def worker_variables(name: str, datasets: Sequence[str]) -> dict[str, str]:
    """Returns variables for all nodes. Ray puts a node's own values in place of the braces."""
    parts = [split_dataset(word) for word in datasets]
    ours = [str(library(each)) for each in preloads_for(any(url for _, url in parts))]
    roots = [("v" if url else "r") + path for path, url in parts if path.startswith("/")]
    return {
        "LD_PRELOAD": ":".join(["${LD_PRELOAD}", *ours]),
        # An old glibc declines the auditor, which then does nothing.
        "LD_AUDIT": f"${{LD_AUDIT}}:{library('auditor')}",
        "GLIBC_TUNABLES": f"{ROOM_FOR_JEMALLOC}:${{GLIBC_TUNABLES}}",
        "MILKWEED_SESSION": str(private_paths(HOMES[0])[0] / f"job-{name}"),
        "MILKWEED_AWAITED": "\n".join([str(ARRIVAL_MS), *roots]),
    }


class Markers:
    """A session's markers. Each is a link whose text is a time: see native/shim/markers.c."""

    def __init__(self, session: Path) -> None:
        self._session = session

    def has(self, marker: Marker) -> bool:
        return os.path.lexists(self._path(marker))

    def leave(self, marker: Marker) -> None:
        with suppress(OSError):  # a shim then waits for as long as it may
            self._session.parent.mkdir(mode=0o700, exist_ok=True)
            self._path(marker).symlink_to(str(now_ms()))

    def clear(self) -> None:
        for marker in Marker:
            with suppress(OSError):
                self._path(marker).unlink()

    def sweep_old_blocks(self) -> None:
        with suppress(OSError):
            for path in self._session.parent.glob(f"{Marker.OVER}.*"):
                if path.lstat().st_mtime < time.time() - KEPT_SECONDS:
                    Markers(path.with_name(path.name.partition(".")[2])).clear()

    def _path(self, marker: Marker) -> Path:
        return self._session.with_name(f"{marker}.{self._session.name}")
