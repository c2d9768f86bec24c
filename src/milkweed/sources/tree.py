"""What a scan has found so far."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection

from milkweed.abi.layout import VIRTUAL_DEVICE, Flag
from milkweed.errors import CannotCacheError
from milkweed.sources.folder import Folder

MAX_FILES = 50_000_000
SECOND = 1_000_000_000  # an entry's times are in nanoseconds

# Another node: it gives an order to its `Sources.scan_part`, and returns the result or None.
Helper = Callable[[bytes], bytes | None]


class Tree:
    """Folders by their paths, which are free of links."""

    def __init__(self, helpers: Callable[[], Collection[Helper]] = tuple) -> None:
        self.helpers = helpers  # those that are at hand now
        self.await_helpers: Callable[[], object] = lambda: None  # for those that are about to come
        self.archive_bytes: tuple[int, int] | None = None  # done and in all, while being indexed
        self._stretches = 0
        self.started_ns = time.time_ns()
        self.listed: dict[bytes, Folder] = {}
        # Entries met one by one: on the way to a dataset, or as the targets of links.
        self.loose: defaultdict[bytes, list[Folder]] = defaultdict(list)
        self._partly_listed: dict[bytes, Folder] = {}
        self.found = self.described = 0
        self._devices: dict[int, int] = {}
        self._lock = threading.Lock()

    def count_found(self, names: int) -> None:
        with self._lock:
            self.found += names
        if self.found > MAX_FILES:
            raise CannotCacheError(
                f"the dataset has more than {MAX_FILES:,} files; choose a part of it with "
                "--include or --exclude"
            )

    def count_described(self, names: int) -> None:
        with self._lock:
            self.described += names

    def number_stretches(self, count: int) -> int:
        """Returns the first of as many new numbers for `Folder.order`."""
        self._stretches += count
        return self._stretches - count + 1

    def index_of_device(self, device: int) -> int:
        with self._lock:
            index = self._devices.setdefault(device, len(self._devices))
        if index >= VIRTUAL_DEVICE:
            raise CannotCacheError(f"the dataset spans more than {VIRTUAL_DEVICE} file systems")
        return index

    def gather_loose(self) -> None:
        """Leaves one folder for each directory, which is what the next two methods see."""
        while self.loose:
            path, parts = self.loose.popitem()
            if not parts:
                continue
            if not (folder := self.listed.get(path)):
                folder = Folder.of_names(b"".join(part.names for part in parts))
                self._partly_listed[path] = folder
            indices = {name: index for index, name in enumerate(folder.all_names())}
            for part in parts:
                _copy_attributes(part, folder, indices)

    def folders(self) -> dict[bytes, Folder]:
        return self.listed | self._partly_listed

    def take(self, path: bytes) -> tuple[Folder, Flag] | None:
        """Remove a directory's folder, and return it with the flag that the directory earns."""
        if folder := self.listed.pop(path, None):
            return folder, Flag.LISTED
        if folder := self._partly_listed.pop(path, None):
            return folder, Flag.BRIDGE
        return None


def _copy_attributes(part: Folder, whole: Folder, indices: dict[bytes, int]) -> None:
    pairs = [(own, indices[name]) for own, name in enumerate(part.all_names()) if name in indices]
    here, there = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    entries = part.entries[here]
    for field in ("name_at", "type"):
        entries[field] = whole.entries[field][there]
    whole.entries[there] = entries
    whole.targets.update((to, part.targets[own]) for own, to in pairs if own in part.targets)
