"""Comes by the job's catalog: from a dead agent's files, from a peer, or by scanning."""

import ctypes
import logging
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from milkweed.abi.session import SessionDirectory, meeting_topic
from milkweed.abi.settings import Settings
from milkweed.base.files import private_paths
from milkweed.base.threads import Workers
from milkweed.catalog import (
    Catalog,
    describe_mounts,
    hold_mounts,
    make_virtual_directories,
    sees_the_same_files,
    write_catalog,
)
from milkweed.errors import CannotCacheError, Warn
from milkweed.pool import CatalogRelay, Peers
from milkweed.sources import Filter
from milkweed.sources.combined import Sources
from milkweed.sources.tree import Tree

BYTES_A_NAME = 150
log = logging.getLogger(__name__)


class Indexing:
    def __init__(
        self, session: SessionDirectory, settings: Settings, sources: Sources, warn: Warn
    ) -> None:
        self._sources = sources
        self._session, self._settings, self._warn = session, settings, warn
        self._path = session.path / "catalog"
        self.relay = CatalogRelay()
        self.tree: Tree | None = None  # while this node scans
        self.fails_everywhere = False  # no node can have a catalog
        self.sees_other_files = False
        self._scan: Future[Tree] | None = None

    def start_scan(self) -> None:
        if not self._scan:
            self._scan = Workers(1).submit(self._walk)

    def obtain(self, peers: Peers) -> Catalog:
        state = self._session.state
        if state.indexed:
            catalog = self._offer(Catalog(self._path, state))
        else:
            catalog = self._from_a_peer(peers) or self._by_scanning(peers)
            describe_mounts(catalog, state)
            self._session.fresh_file("tables", catalog.tables_size)
        catalog.map_tables(self._session.path / "tables")
        make_virtual_directories(catalog)
        hold_mounts(catalog)
        state.indexed = True
        log.info("catalog of %d names in %d units", len(catalog.entries), len(catalog.units))
        return catalog

    def _from_a_peer(self, peers: Peers) -> Catalog | None:
        try:
            if not self.relay.receive(peers, partial(self._session.fresh_file, "catalog")):
                return None
        except CannotCacheError:
            self.fails_everywhere = True
            raise
        catalog = Catalog(self._path, self._session.state)
        self.sees_other_files = not sees_the_same_files(
            catalog, self._settings.datasets, self._sources
        )
        return None if self.sees_other_files else catalog

    def _by_scanning(self, peers: Peers) -> Catalog:
        self.start_scan()
        assert self._scan
        try:
            tree = self._scan.result()
            self._session.fresh_file("catalog", BYTES_A_NAME * tree.found)
            largest_tier = max(member.largest_tier for member in peers.roster.members)
            write_catalog(tree, self._path, largest_tier)
        except CannotCacheError as error:
            self.fails_everywhere = True
            self.relay.fail(str(error))
            raise
        _return_free_memory()
        return self._offer(Catalog(self._path, self._session.state))

    def _offer(self, catalog: Catalog) -> Catalog:
        if not self.sees_other_files:
            self.relay.offer(self._path, catalog.id, len(catalog.content), len(catalog.content))
        return catalog

    def _walk(self) -> Tree:
        settings, started = self._settings, time.monotonic()
        self.tree = tree = Tree()
        try:
            chosen = Filter(settings.include, settings.exclude)
            for warning in self._sources.list(tree, chosen, self._our_own_files()):
                self._warn(warning)
        finally:
            self.tree = None
        log.info("scanned %d names in %.2f s", tree.found, time.monotonic() - started)
        return tree

    def _our_own_files(self) -> list[Path]:
        """These change behind the shim's back, so they are left out if they lie in a dataset."""
        settings = self._settings
        paths = [self._session.path.parent, settings.stats, settings.log, settings.trace]
        paths += [path for tier in settings.tiers for path in private_paths(tier.path)]
        paths += private_paths(settings.pool, meeting_topic(settings)) if settings.pool else []
        return [path for path in paths if path]


def _return_free_memory() -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
