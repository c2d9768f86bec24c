"""Finds out whether an immutable dataset has really changed where it has been doubted.

A doubt alone proves nothing: uv opens its lock for writing, and SQLite makes a journal and deletes it.
"""

from collections.abc import Callable

import numpy as np

from milkweed.abi.layout import VIRTUAL_DEVICE
from milkweed.catalog import Catalog, is_listing_unchanged, listing_of
from milkweed.sources.combined import Sources

# With more suspects, the dataset counts as changed. Each look takes two old ones again.
MOST_SUSPECTS, LOOKS_A_TIME = 256, 2
ALWAYS = 0xFFFF_FFFF  # An entry with this stamp is never believed, whether or not it changes.
JOURNALS = (b"-journal", b"-wal", b"-shm")


class Suspects:
    def __init__(self, catalog: Catalog, sources: Sources) -> None:
        self._catalog, self._sources = catalog, sources
        # By entry, in the order of their turns. Each takes whether the job has ended.
        self._is_unchanged: dict[int, Callable[[bool], bool]] = {}
        self._doubt_count = 0

    def first_changed(self, is_the_end: bool) -> bytes | None:
        """Returns a changed path, of the new suspects and a few old ones; at the end, of all."""
        new = [entry for entry in self._doubted() if entry not in self._is_unchanged]
        if len(new) + len(self._is_unchanged) > MOST_SUSPECTS:
            return self._catalog.path_of(new[0])
        old = list(self._is_unchanged)[: None if is_the_end else LOOKS_A_TIME]
        self._is_unchanged |= {entry: self._test_for(entry) for entry in new}
        for entry in new + old:
            test = self._is_unchanged[entry] = self._is_unchanged.pop(entry)
            if not test(is_the_end):
                return self._catalog.path_of(entry)
        return None

    def _doubted(self) -> list[int]:
        catalog = self._catalog
        if self._doubt_count == (count := catalog.trust.doubt_count):
            return []
        self._doubt_count, directories = count, catalog.directories
        stamps = catalog.generations["doubted_at"]
        doubted = np.union1d(
            np.flatnonzero((stamps != 0) & (stamps != ALWAYS)),
            directories["entry"][directories["names_doubted_at"] != 0],
        )
        is_real = catalog.entries["device"][doubted] != VIRTUAL_DEVICE
        entries = doubted[catalog.are_promised(doubted) & is_real].tolist()
        return [
            each for each in entries if catalog.is_listed(each) or not catalog.is_directory(each)
        ]

    def _test_for(self, entry: int) -> Callable[[bool], bool]:
        """Returns a test against the entry as it is now, since a new listing may replace it."""
        known = self._catalog.identity_of(entry)
        is_listed = self._catalog.is_listed(entry)
        listing = listing_of(self._catalog, self._catalog.members_of(entry)) if is_listed else None

        def is_unchanged(is_the_end: bool) -> bool:
            def is_ignored(path: bytes) -> bool:
                may_yet_go = not is_the_end and path.endswith(JOURNALS)
                return may_yet_go or self._sources.is_mount_point(path)

            if self._sources.is_mount_point(known.path):
                return True
            now = self._sources.identify_again(known)
            if now and now._replace(ino=0) == known._replace(ino=0):
                return True
            return is_listing_unchanged(known.path, listing, is_ignored)

        return is_unchanged
