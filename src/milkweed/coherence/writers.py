"""Finds the files that this node's programs have open for writing.

A write sets a file's times when it begins, so a copy made during one would pass for the final version.
"""

import os
import re
import stat
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milkweed.abi import pump
from milkweed.abi.layout import Trust
from milkweed.abi.session import now_ms
from milkweed.sources.folder import Entries

OPENING_MS = 1_000  # A file is surely open this long after a shim has noted the open.
_WRITABLE_MAPPING = re.compile(rb"^\S+ .w.s \S+ \S+ (\d+) +(/.*)$", re.MULTILINE)
_INODE = re.compile(rb"^ino:\s*(\d+)", re.MULTILINE)


class OpenFiles(NamedTuple):
    paths: set[int]  # by their hashes
    inodes: set[int]


class Writers:
    def __init__(self, session: Path, trust: Trust) -> None:
        self._mark, self._trust = os.fsencode(session / "session"), trust
        self._found, self._found_at = OpenFiles(set(), set()), 0
        self._is_ours: dict[tuple[str, int], bool] = {}  # by process id, and its inode in /proc
        self._lock = threading.Lock()

    def now(self, may_include_closed: bool = False) -> OpenFiles:
        with self._lock:
            is_complete = self._found_at > self._trust.last_write_open + OPENING_MS
            if not (is_complete and may_include_closed):
                self._found_at, self._found = now_ms(), self._look()
            return self._found

    def among(self, entries: Entries, ids: NDArray[np.uint32]) -> list[int]:
        """Returns the hashes of those that are being written, under any of their names."""

        def written(files: OpenFiles) -> list[int]:
            hashes = entries["hash"][ids]
            is_open = np.isin(hashes, np.array(list(files.paths), np.uint64))
            linked = np.flatnonzero(entries["nlink"][ids] > 1)
            linked = linked[entries["mode"][ids[linked]] >> 12 == stat.S_IFREG >> 12]
            if len(linked):
                inodes = np.array(list(files.inodes), np.uint64)
                is_open[linked] |= np.isin(entries["ino"][ids[linked]], inodes)
            return list(hashes[is_open].tolist())

        return written(self.now(may_include_closed=True)) and written(self.now())

    def _look(self) -> OpenFiles:
        found, user, known = OpenFiles(set(), set()), os.geteuid(), {}
        with suppress(OSError), os.scandir("/proc") as processes:
            for process in processes:
                with suppress(OSError):
                    if process.name.isdecimal() and process.stat().st_uid == user:
                        key = process.name, process.inode()
                        known[key] = self._look_at(process.path, self._is_ours.get(key), found)
        self._is_ours = {key: True for key, is_ours in known.items() if is_ours}
        return found

    def _look_at(self, process: str, is_ours: bool | None, found: OpenFiles) -> bool:
        """Adds what a process writes. Returns whether it maps the session, and so is the job's."""
        if not is_ours or self._trust.may_map_to_write:
            maps = Path(process, "maps").read_bytes()
            if not is_ours and self._mark not in maps:
                return False
            for inode, path in _WRITABLE_MAPPING.findall(maps):
                _add(found, path, int(inode))
        for descriptor in os.listdir(f"{process}/fd"):
            with suppress(OSError):
                link = os.fsencode(f"{process}/fd/{descriptor}")
                if (
                    os.lstat(link).st_mode & stat.S_IWUSR
                    and (path := os.readlink(link))[:1] == b"/"
                ):
                    inode = _INODE.search(Path(process, "fdinfo", descriptor).read_bytes())
                    _add(found, path, int(inode[1]) if inode else 0)
        return True


def _add(found: OpenFiles, path: bytes, inode: int) -> None:
    found.paths.add(pump.hash_of_path(path))
    if not path.startswith((b"/dev/null", b"/dev/pts/", b"/memfd:")):
        found.inodes.add(inode)
