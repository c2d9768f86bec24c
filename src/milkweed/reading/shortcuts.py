"""Publishes the first step of a unit's plan, so that the shim and the pump need not ask each time."""

import ctypes

from milkweed.abi import pump
from milkweed.abi.layout import (
    PEER_SHIFT,
    SHORTCUT_BITS,
    SMALL_FILE,
    Access,
    Shortcut,
    ShortcutState,
)
from milkweed.catalog import Catalog
from milkweed.pool import Peers
from milkweed.reading.plan import TINY_FILE, Facts, Holder, plan_shortcut
from milkweed.reading.source_reader import SourceReader
from milkweed.store import Copies, Window


class Shortcuts:
    def __init__(
        self, catalog: Catalog, copies: Copies, window: Window, source: SourceReader, peers: Peers
    ) -> None:
        self._catalog, self._source, self._peers = catalog, source, peers
        self.queued_ahead = catalog.tables.take_scratch().data
        self.state = ShortcutState(
            ctypes.pointer(copies.store),
            ctypes.pointer(window.state),
            pump.as_bytes(self.queued_ahead),
        )

    def start(self) -> None:
        pump.start_shortcuts(self.state)

    def publish(self, piece: int, facts: Facts, holder: int) -> None:
        """Publishes a unit's shortcuts, from the facts of a read of one of its pieces."""
        catalog = self._catalog
        files = catalog.view.units[unit := catalog.unit_of(piece)]
        facts.unit_has_tiny_files = files.cost <= files.count * TINY_FILE
        cell = 0
        for access in self._ways_to_read(piece, facts.size):
            shortcut = plan_shortcut(facts, access)
            if shortcut != Shortcut.SOURCE_TO_TIER or self._source.is_plain(piece):
                cell |= (shortcut or 0) << SHORTCUT_BITS * access
        if cell and facts.holder == Holder.PEER:
            cell |= self._peers.number_of(holder) << PEER_SHIFT
        catalog.shortcuts[unit] = cell

    def _ways_to_read(self, piece: int, size: int) -> list[Access]:
        """Returns those that are worth a shortcut. The shard trial must see each scan of a shard."""
        if self._catalog.is_chunk(piece):
            return [Access.RANGE, Access.SCAN]
        return [Access.OPEN] if size < SMALL_FILE else [Access.OPEN, Access.RANGE]

    def withdraw(self, shortcut: Shortcut) -> None:
        table = self._catalog.shortcuts
        table[table == shortcut] = 0
