"""Decides when this node has used enough of a directory, or of a tree, to pay for its listing."""

import os
import threading
from contextlib import suppress

from milkweed.abi.layout import BULK_USES
from milkweed.base.files import path_below
from milkweed.catalog import Catalog, is_in_packages

FEWEST_OPENS = 2  # One open in a directory never pays for listing it.
DIRECTORY_BYTES_AN_OPEN = 2048  # a directory's size is the only free hint of its number of names
# So many new files of a directory are surveyed singly before it is listed again.
FIRST_NEW_FILES = 3
NAMES_A_SURVEY = 8  # Listing this many names costs the source as much as a survey of one file.
MOST_REMEMBERED = 1 << 16


class Demand:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._lock = catalog, threading.Lock()
        self._opens: dict[bytes, int] = {}  # by directory, as are the next two
        self._new_files: dict[bytes, tuple[int, int]] = {}  # how many, and how many are enough
        self._subdirectories: dict[bytes, set[bytes]] = {}
        self._trees: set[bytes] = set()

    def pays_for_a_first_listing(self, directory: bytes) -> bool:
        """Counts an open in a directory that has no listing. Returns whether one would now pay."""
        is_on_its_way = not self._catalog.status.is_listed and self._catalog.setup.has_datasets
        if is_on_its_way or is_in_packages(directory):
            return True
        with self._lock:
            if any(path_below(tree, directory) is not None for tree in self._trees):
                return True
            self._make_room()
            opens = self._opens[directory] = self._opens.get(directory, 0) + 1
        with suppress(OSError):
            if FEWEST_OPENS <= opens < BULK_USES:
                return opens >= os.stat(directory).st_size // DIRECTORY_BYTES_AN_OPEN
        return opens >= BULK_USES

    def pays_for_a_new_listing(self, directory: bytes) -> bool:
        """Counts a file that its directory's listing lacks. Returns whether a new listing would now
        pay; each takes twice as many files as the last."""
        catalog = self._catalog
        entry = catalog.find(directory)
        if entry is None or not (catalog.is_listed(entry) and catalog.status.is_listed):
            return False
        with self._lock:
            self._make_room()
            count, enough = self._new_files.get(directory, (0, FIRST_NEW_FILES))
            enough = max(min(enough, catalog.names_in(entry) // NAMES_A_SURVEY), FIRST_NEW_FILES)
            has_paid = count + 1 >= enough
            self._new_files[directory] = (0, 2 * enough) if has_paid else (count + 1, enough)
        return has_paid

    def trees_paid_for(self, root: bytes, directory: bytes) -> list[bytes]:
        """Counts a directory that has no listing. Returns those above it that are now bulk."""
        paid: list[bytes] = []
        with self._lock:
            self._make_room()
            while directory != root and not is_in_packages(directory):
                directory, name = os.path.split(directory)
                (names := self._subdirectories.setdefault(directory, set())).add(name)
                if len(names) >= BULK_USES:
                    names.clear()
                    if directory not in self._trees:
                        paid.append(directory)
            self._trees.update(paid)
        return paid

    def _make_room(self) -> None:
        for table in (self._opens, self._new_files, self._subdirectories):
            if len(table) > MOST_REMEMBERED:
                table.clear()
