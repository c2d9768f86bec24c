"""Finds a user's meeting directories, and removes those that killed jobs have left."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from milkweed.base.files import open_if_private
from milkweed.base.users import user_number

DEAD_SECONDS = 3600  # a living job touches its own every few seconds


def _named_as_ours(pool: Path, kinds: str) -> list[Path]:
    pattern = re.compile(rf"milkweed-{user_number()}-[0-9a-f]{{16}}{kinds}(\.\d)?")
    return [pool / name for name in sorted(filter(pattern.fullmatch, os.listdir(pool)))]


def _is_ours(directory: Path) -> bool:
    if (descriptor := open_if_private(directory, is_remote=True)) is not None:
        os.close(descriptor)
    return descriptor is not None


def meetings_in(pool: Path) -> Iterator[Path]:
    return filter(_is_ours, _named_as_ours(pool, ""))


def sweep_dead_meetings(ours: Path) -> None:
    """Deletes the directories of dead pools. A living one that is hit makes its own again."""
    with suppress(OSError):
        now = ours.stat().st_mtime  # just changed, and by the same clock as the others
        for directory in _named_as_ours(ours.parent, "(-bench)?"):
            with suppress(OSError):
                if directory.lstat().st_mtime < now - DEAD_SECONDS and _is_ours(directory):
                    shutil.rmtree(directory)
