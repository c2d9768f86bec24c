"""Limits what is kept in the pool directory, which is usually in the user's home."""

import os
import time
from contextlib import suppress
from pathlib import Path

MOST_KEPT = 1 << 30
KEPT_SECONDS = 30 * 86400
DAY = 86400
_next_look: dict[Path, float] = {}


def note_use(path: Path) -> None:
    """Moves the file's mtime, once a day, since access times may not move."""
    with suppress(OSError):
        if path.stat().st_mtime < time.time() - DAY:
            os.utime(path)


def keep_within_budget(directory: Path) -> None:
    """Deletes what has long been unused, and then the oldest, but nothing that is in daily use."""
    if time.monotonic() < _next_look.get(directory, 0):
        return  # a glob of archives saves thousands
    _next_look[directory] = time.monotonic() + 60
    with suppress(OSError):
        files = [(each.stat(), each) for each in directory.glob("catalog*") if not each.suffix]
        total = 0
        for status, path in sorted(files, key=lambda each: -each[0].st_mtime):
            total += status.st_size
            if (
                total > MOST_KEPT and status.st_mtime < time.time() - 2 * DAY
            ) or status.st_mtime < time.time() - KEPT_SECONDS:
                for each in directory.glob(f"{path.name}*"):  # with what lies beside it
                    each.unlink(missing_ok=True)
