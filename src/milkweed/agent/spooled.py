"""Makes copies of what the pass for an archive's index has left in this node's spool."""

from collections.abc import Callable

import numpy as np

from milkweed.abi.layout import VIRTUAL_DEVICE
from milkweed.base.threads import start_thread
from milkweed.catalog import Catalog
from milkweed.pool import Placer
from milkweed.sources.combined import Sources


class Spooled:
    def __init__(
        self, catalog: Catalog, sources: Sources, placer: Placer, fill: Callable[[range], None]
    ) -> None:
        self._catalog, self._sources, self._placer, self._fill = catalog, sources, placer, fill
        self._units: list[int] = []

    def reserve(self, added: range) -> list[int]:
        """Returns those of the new units that are wholly in the spool, and have room."""
        catalog, packed = self._catalog, self._sources.all_packed().values()
        if not any(source.has_spooled() for source in packed):
            return []
        rows = slice(added.start, added.stop)
        devices = catalog.entries["device"][catalog.pieces["entry"][catalog.units["first"][rows]]]
        virtual = added.start + np.flatnonzero((devices == VIRTUAL_DEVICE) & catalog.pooled[rows])
        units = list(filter(self._placer.reserve_spare, filter(self._is_spooled, virtual.tolist())))
        self._units += units
        return units

    def _is_spooled(self, unit: int) -> bool:
        first, last = self._catalog.ends_of(unit)
        source = self._sources.packed(first.path)
        return bool(source and source.is_spooled(first, last))

    def start_copying(self) -> None:
        if self._sources.all_packed():
            start_thread(self._copy)

    def _copy(self) -> None:
        try:
            for unit in self._units:
                first, _ = self._catalog.ends_of(unit)
                if source := self._sources.packed(first.path):
                    source.drop_spooled(before=first)
                if self._placer.has_room(unit):
                    self._fill(self._catalog.pieces_of(unit))
        finally:
            for source in self._sources.all_packed().values():
                source.drop_spooled(None)
