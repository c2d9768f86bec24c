"""Which of the source's files this node's programs have used, from the shims' `uses` table."""

import os
from collections.abc import Hashable, Iterator
from contextlib import suppress

import numpy as np

from milkweed.abi.layout import VIRTUAL_DEVICE
from milkweed.abi.transfer_errors import TransferError
from milkweed.catalog import Catalog
from milkweed.sources.combined import Sources
from milkweed.sources.folder import Indices


class UsedFiles:
    """Says which files have been used, as `Uses` in access_times.py asks."""

    def __init__(self, catalog: Catalog, sources: Sources) -> None:
        self._catalog, self._sources = catalog, sources
        self._passed_over: set[Hashable] = set()
        self.start_over()

    def start_over(self) -> None:
        self._given = np.zeros(0, bool)
        self._count = 0
        self._archives: set[str] = set()

    def has_news(self) -> bool:
        return bool(np.count_nonzero(self._catalog.uses) > self._count)

    def pass_over(self, mount: Hashable) -> None:
        self._passed_over.add(mount)

    def news(self, accessed_before: float) -> Iterator[tuple[Hashable, bytes]]:
        if not self.has_news():
            return
        uses = self._catalog.uses
        self._given = np.pad(self._given, (0, len(uses) - len(self._given)))
        new = np.flatnonzero(uses.astype(bool) & ~self._given)
        self._given[new], self._count = True, self._count + len(new)
        devices, times = (self._catalog.entries[field] for field in ("device", "atime"))
        is_virtual = devices[new] == VIRTUAL_DEVICE
        yield from self._archives_of(new[is_virtual])
        due = new[~is_virtual & (times[new] < accessed_before * 1e9)]
        # Shuffled, so that jobs which end before they are through do not all do the same ones.
        for entry in np.random.default_rng().permutation(due) if len(due) else ():
            if (device := int(devices[entry])) not in self._passed_over:
                yield device, self._catalog.path_of(int(entry))

    def _archives_of(self, members: Indices) -> Iterator[tuple[Hashable, bytes]]:
        """Yields the archives that hold these members. One member of each unit is enough to tell."""
        catalog = self._catalog
        _, firsts = np.unique(
            catalog.pieces["unit"][catalog.entries["link"][members]], return_index=True
        )
        for member in map(catalog.identity_of, members[firsts].tolist()):
            with suppress(TransferError):
                source = self._sources.packed(member.path)
                for name in source.archive_of(member) if source else ():
                    directory = os.path.dirname(name)
                    if name in self._archives or directory in self._passed_over:
                        continue
                    self._archives.add(name)
                    yield directory, os.fsencode(name)
