"""A tree holds what a scan has found so far."""

import math
import os
import stat
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from milkweed.abi.layout import VIRTUAL_DEVICE, Flag
from milkweed.errors import CannotCacheError
from milkweed.sources.folder import ENTRY, Folder, known_as

SECOND = 1_000_000_000  # an entry's times are in nanoseconds

# A helper gives an order to another node's `Sources.scan_part`, and returns the result or None.
Helper = Callable[[bytes], bytes | None]


class _Finished(NamedTuple):
    path: bytes
    folder: Folder
    is_loose: bool


class Tree:
    """The folders of a scan by their paths, which are free of links."""

    def __init__(self, helpers: Callable[[], Collection[Helper]] = tuple) -> None:
        self.helpers = helpers  # this returns those that are at hand now
        self.await_helpers: Callable[[], object] = lambda: None  # some may be about to come
        self.archive_bytes: tuple[int, int] | None = None  # done and in all, while being indexed
        self._sections = 0
        self.started_ns = time.time_ns()
        self.listed: dict[bytes, Folder] = {}
        # Loose entries were met one by one: on the way to a dataset, or as the targets of links.
        self.loose: defaultdict[bytes, list[Folder]] = defaultdict(list)
        self._partly_listed: dict[bytes, Folder] = {}
        self.found = self.described = 0
        self.most_names = math.inf  # of real directories, for which there is memory
        self.is_cut_short = False  # for that reason
        self.too_large: list[bytes] = []  # directories that would not fit even alone
        self._finished: deque[_Finished] = deque()
        self.names_finished = 0  # that have yet to be taken
        self._directories: dict[bytes, bytes] = {}  # the entry of each, for the way to its files
        self._devices: dict[int, int] = {}
        self._lock = threading.Lock()

    def has_room_for(self, path: bytes, names: int = 0) -> bool:
        """Returns whether a listing may go on. If not, its names so far are no longer counted."""
        if self.found <= self.most_names:
            return True
        self.count_found(-names)
        self.is_cut_short = True
        if names > self.most_names:
            self.too_large.append(path)
        return False

    def count_found(self, names: int) -> None:
        with self._lock:
            self.found += names

    def count_described(self, names: int) -> None:
        with self._lock:
            self.described += names

    def number_sections(self, count: int) -> int:
        """Returns the first of as many new numbers for `Folder.order`."""
        self._sections += count
        return self._sections - count + 1

    def index_of_device(self, device: int) -> int:
        with self._lock:
            index = self._devices.setdefault(device, len(self._devices))
        if index >= VIRTUAL_DEVICE:
            raise CannotCacheError(f"the dataset spans more than {VIRTUAL_DEVICE} file systems")
        return index

    def add_directory(self, path: bytes, entry: np.void) -> None:
        self._directories[path] = entry.tobytes()

    def finish(self, path: bytes, loose: Folder | None = None) -> None:
        """Says that a directory's listing, or one of its loose folders, is complete."""
        if loose:
            for index in np.flatnonzero(known_as(loose.entries, stat.S_IFDIR)).tolist():
                self.add_directory(os.path.join(path, loose.name(index)), loose.entries[index])
        finished = _Finished(path, loose or self.listed[path], is_loose=bool(loose))
        with self._lock:
            self._finished.append(finished)
            self.names_finished += len(finished.folder.entries)

    def has_just_finished(self, paths: Collection[bytes]) -> bool:
        return any(each.path in paths and not each.is_loose for each in list(self._finished))

    def take_finished(self, leaves_them: bool = True, enough: float = math.inf) -> "Tree | None":
        """Returns a tree of what has been finished since the last call, while the scan goes on. It
        takes no further folder once it has `enough` names."""
        part, names, enough = Tree(), 0, min(enough, self.names_finished)
        part.started_ns = self.started_ns
        while names < enough:
            path, folder, is_loose = self._finished.popleft()
            names += len(folder.entries)
            if is_loose:
                part.loose[path].append(folder.copy())
            elif leaves_them:
                part.listed[path] = folder.copy()
            else:
                part.listed[path] = self.listed.pop(path)
        with self._lock:
            self.names_finished -= names
        ways: defaultdict[bytes, dict[bytes, bytes]] = defaultdict(dict)
        for path in {*part.listed, *part.loose}:
            parent, name = os.path.split(path)
            while name and name not in ways[parent] and path in self._directories:
                ways[parent][name] = self._directories[path]
                parent, name = os.path.split(path := parent)
        for path, rows in ways.items():
            if rows and path not in part.listed:
                entries = np.frombuffer(b"".join(rows.values()), ENTRY).copy()
                part.loose[path].append(Folder.of_rows(rows, entries))
        return part if part.listed or part.loose else None

    def gather_loose(self) -> None:
        """Leaves one folder for each directory, which is what the next two methods see."""
        while self.loose:
            path, parts = self.loose.popitem()
            if not parts:
                continue
            if not (folder := self.listed.get(path)):
                names = dict.fromkeys(name for part in parts for name in part.all_names())
                folder = Folder.of_names(b"".join(name + b"\0" for name in names))
                self._partly_listed[path] = folder
            indices = {name: index for index, name in enumerate(folder.all_names())}
            for part in parts:
                _copy_attributes(part, folder, indices)

    def folders(self) -> dict[bytes, Folder]:
        return self.listed | self._partly_listed

    def take(self, path: bytes) -> tuple[Folder, Flag] | None:
        """Removes a directory's folder, and returns it with the flag that the directory earns."""
        if folder := self.listed.pop(path, None):
            return folder, Flag.LISTED
        if folder := self._partly_listed.pop(path, None):
            return folder, Flag.PARTLY_LISTED
        return None


def _copy_attributes(part: Folder, whole: Folder, indices: dict[bytes, int]) -> None:
    pairs = [(own, indices[name]) for own, name in enumerate(part.all_names()) if name in indices]
    here, there = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    entries = part.entries[here]
    for field in ("name_at", "type"):
        entries[field] = whole.entries[field][there]
    whole.entries[there] = entries
    whole.targets.update((to, part.targets[own]) for own, to in pairs if own in part.targets)
