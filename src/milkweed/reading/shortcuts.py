"""Publishes the plan for a unit's small files, so that the shim and the pump need not ask for each."""

from milkweed.abi.layout import PEER_SHIFT, SMALL_FILE, Shortcut
from milkweed.catalog import Catalog
from milkweed.pool import Peers
from milkweed.reading.plan import TINY_FILE, Facts, plan_shortcut
from milkweed.reading.source_reader import SourceReader

_FROM_A_PEER = (Shortcut.PEER_TO_TIER, Shortcut.PEER_TO_NAMELESS, Shortcut.UNIT_TO_TIER)


class Shortcuts:
    def __init__(self, catalog: Catalog, source: SourceReader, peers: Peers) -> None:
        self._catalog, self._source, self._peers = catalog, source, peers

    def publish(self, piece: int, facts: Facts, holder: int) -> None:
        """From the facts of a read of one of them."""
        catalog = self._catalog
        if facts.size >= SMALL_FILE or catalog.is_chunk(piece):
            return
        files = catalog.view.units[unit := catalog.unit_of(piece)]
        facts.has_tiny_neighbours = files.cost <= files.count * TINY_FILE
        shortcut = plan_shortcut(facts)
        if shortcut == Shortcut.SOURCE_TO_TIER and not self._source.is_plain(piece):
            shortcut = None
        peer = self._peers.number_of(holder) if shortcut in _FROM_A_PEER else 0
        catalog.shortcuts[unit] = (shortcut or 0) | peer << PEER_SHIFT

    def withdraw(self, shortcut: Shortcut) -> None:
        table = self._catalog.shortcuts
        table[table == shortcut] = 0
