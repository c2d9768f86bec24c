"""Removes the meeting directories that killed jobs have left in the pool's directory."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from milkweed.base.files import open_if_private

DEAD_SECONDS = 3600  # a living job touches its own every few seconds


def sweep_dead_meetings(ours: Path) -> None:
    """If this is ever wrong, that job loses its permits, which costs it speed only."""
    pattern = re.compile(rf"milkweed-{os.geteuid()}-[0-9a-f]{{16}}(-bench)?(\.\d)?")
    with suppress(OSError):
        now = ours.stat().st_mtime  # just changed, and by the same clock as the others
        for name in filter(pattern.fullmatch, os.listdir(ours.parent)):
            with suppress(OSError):
                _remove_if_older(ours.parent / name, now - DEAD_SECONDS)


def _remove_if_older(directory: Path, time: float) -> None:
    if (descriptor := open_if_private(directory)) is not None:
        is_old = os.fstat(descriptor).st_mtime < time
        os.close(descriptor)
        if is_old:
            shutil.rmtree(directory)
