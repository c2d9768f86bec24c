"""Comes by the job's catalog: from a dead agent, a peer or an earlier job, or else by scanning."""

import ctypes
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from milkweed.abi.session import SessionDirectory, meeting_topics
from milkweed.abi.settings import Settings
from milkweed.base.files import private_paths
from milkweed.base.threads import Workers
from milkweed.catalog import (
    Catalog,
    KeptCatalog,
    code_in_use,
    describe_mounts,
    forget_catalogs,
    hold_mounts,
    make_virtual_directories,
    sees_the_same_files,
    write_catalog,
)
from milkweed.coherence.changes import seek_admission
from milkweed.coherence.fences import Fences
from milkweed.coherence.ties import Ties
from milkweed.errors import CannotCacheError, Warn
from milkweed.pool import CatalogRelay, Membership, Peers, nodes_to_ask
from milkweed.pool.messages import ScannedPart, ScanPart
from milkweed.sources import Filter
from milkweed.sources.combined import Sources
from milkweed.sources.tree import Helper, Tree

BYTES_A_NAME = 150
KEEPING_SECONDS = 10.0  # at the job's end
log = logging.getLogger(__name__)


class Indexing:
    def __init__(
        self,
        session: SessionDirectory,
        settings: Settings,
        sources: Sources,
        ties: Ties,
        warn: Warn,
    ) -> None:
        self._sources, self._ties = sources, ties
        self.fences: Fences | None = None
        self._session, self._settings, self._warn = session, settings, warn
        self._path = session.path / "catalog"
        self.relay = CatalogRelay()
        self.tree: Tree | None = None  # while this node scans
        self.fails_everywhere = False  # no node can have a catalog
        self._sees_other_files = False
        self._scan: Future[Tree] | None = None
        self._helpers: Callable[[], list[Helper]] = list
        self._kept: KeptCatalog | None = None
        self._keeps_catalog = settings.immutable and settings.kept_catalogs is not None
        self._remembered: list[int] = []
        self._has_forgotten = False
        self._has_gathered = threading.Event()
        self._keeper = Workers(1)  # its directory may hang
        self._keeping: Future[None] | None = None

    def start_scan(self) -> None:
        """Unless there may be no need, which shows only when the nodes have met."""
        if not self._keeps_catalog:
            self._start_scan()

    def _start_scan(self) -> None:
        if not self._scan:
            if self.fences:
                self.fences.before_scanning()
            self._scan = Workers(1).submit(self._walk)

    def start_scan_if_first(self, membership: Membership, peers: Peers) -> None:
        self._helpers = partial(_helpers_among, membership, peers)
        if not nodes_to_ask(membership):
            self.start_scan()

    def obtain(self, membership: Membership, peers: Peers) -> Catalog:
        state = self._session.state
        self._has_gathered.set()
        if state.indexed:
            catalog = self._offer(Catalog(self._path, state))
            catalog.map_tables(self._session.path / "tables")
        else:
            largest_tier = _agree_on_largest_tier(membership, self._settings.memory)
            received = None if self._scan else self._from_a_peer(membership, peers)
            if self._keeps_catalog:
                self._kept = KeptCatalog(self._settings, self._sources, largest_tier)
            catalog = received or self._from_an_earlier_job() or self._by_scanning(largest_tier)
            describe_mounts(catalog, state)
        make_virtual_directories(catalog)
        hold_mounts(catalog)
        state.indexed = True
        log.info("catalog of %d names in %d units", len(catalog.entries), len(catalog.units))
        return catalog

    def _from_a_peer(self, membership: Membership, peers: Peers) -> Catalog | None:
        fresh_file = partial(self._session.fresh_file, "catalog")
        try:
            if not self.relay.receive(peers, nodes_to_ask(membership), fresh_file):
                return None
        except CannotCacheError:
            self.fails_everywhere = True
            raise
        catalog = Catalog(self._path, self._session.state)
        if not sees_the_same_files(catalog, self._settings.datasets, self._sources):
            self._sees_other_files = True
            self._warn(
                "the dataset's path leads to other files here than on the other nodes; caching alone"
            )
            return None
        marks = seek_admission(catalog, nodes_to_ask(membership), membership, peers, self._ties)
        if marks is None:
            return None
        self._map_fresh_tables(catalog)
        catalog.marks[:] = marks
        if self.fences:
            self.fences.make_permit()
        return catalog

    def _from_an_earlier_job(self) -> Catalog | None:
        if not self._kept or self._sees_other_files:
            return None
        if self.fences:
            self.fences.before_scanning()
        fresh_file = partial(self._session.fresh_file, "catalog")
        catalog = self._kept.load(fresh_file, self._session.state)
        if not catalog or not sees_the_same_files(catalog, self._settings.datasets, self._sources):
            return None
        log.info("using the kept catalog")
        self._map_fresh_tables(catalog)
        return self._offer(catalog)

    def _keep(self, kept: KeptCatalog, catalog: Catalog) -> None:
        try:
            kept.save(catalog)
        except OSError as error:
            where = self._settings.kept_catalogs
            self._warn(
                f"cannot keep the catalog in {where} ({error.strerror}), "
                "so the next job scans again: give --pool"
            )

    def forget_if_changed(self, catalog: Catalog, waits: bool = True) -> None:
        """The job has broken the promise itself, or has found it broken: under any filters."""
        if self._keeps_catalog and not self._has_forgotten and self._has_changes(catalog):
            names = [dataset.name for dataset in self._settings.datasets]
            self._has_forgotten = True
            self._keeping = self._keeper.submit(_forget, self._settings, names)
        if waits and self._keeping:
            with suppress(TimeoutError):
                self._keeping.result(KEEPING_SECONDS)

    def _has_changes(self, catalog: Catalog) -> bool:
        return bool(self._session.state.has_new_bytecode or catalog.marks.any())

    def code_last_used(self, catalog: Catalog) -> list[int]:
        self._remembered = self._kept.code_last_used(catalog) if self._kept else []
        return self._remembered

    def remember_code(self, catalog: Catalog) -> None:
        """For the next job to fetch first. Before `forget_if_changed`, which waits for it."""
        if self._kept and (entries := code_in_use(catalog)) and entries != self._remembered:
            self._keeping = self._keeper.submit(self._kept.remember_code, catalog, entries)

    def _map_fresh_tables(self, catalog: Catalog) -> None:
        catalog.map_tables(self._session.fresh_file("tables", catalog.tables_size))

    def _by_scanning(self, largest_tier: int) -> Catalog:
        self._start_scan()
        assert self._scan
        try:
            tree = self._scan.result()
            self._session.fresh_file("catalog", BYTES_A_NAME * tree.found)
            write_catalog(tree, self._path, largest_tier)
        except CannotCacheError as error:
            self.fails_everywhere = True
            self.relay.fail(str(error))
            raise
        _return_free_memory()
        self._map_fresh_tables(catalog := Catalog(self._path, self._session.state))
        if self._kept and not self._sees_other_files:
            self._keeping = self._keeper.submit(self._keep, self._kept, catalog)
        return self._offer(catalog)

    def _offer(self, catalog: Catalog) -> Catalog:
        if not self._sees_other_files:
            self.relay.offer(self._path, catalog.id, len(catalog.content), len(catalog.content))
        return catalog

    def _walk(self) -> Tree:
        settings, started = self._settings, time.monotonic()
        self.tree = tree = Tree(list if self._sees_other_files else self._helpers)
        tree.await_helpers = self._has_gathered.wait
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
        if pool := settings.pool_directory:
            paths += [
                path for topic in meeting_topics(settings) for path in private_paths(pool, topic)
            ]
        return [path for path in paths if path]


@dataclass(frozen=True)
class _Helper:
    peers: Peers
    node: int

    def __call__(self, order: bytes) -> bytes | None:
        answer = self.peers.ask_once(self.node, ScanPart(order))
        return answer.result if isinstance(answer, ScannedPart) else None


def _forget(settings: Settings, datasets: list[str]) -> None:
    homes = settings.kept_catalogs, settings.usual_catalogs
    list(forget_catalogs(homes, datasets, pretend=False))


def _helpers_among(membership: Membership, peers: Peers) -> list[Helper]:
    mates = (each for each in membership.of_our_job() if each.paths == membership.me.paths)
    return [_Helper(peers, mate.token) for mate in mates if mate.token != peers.me]


def _agree_on_largest_tier(membership: Membership, window: int) -> int:
    """Jobs share only the units that they cut alike, so the pool's first choice stands."""
    members = sorted(membership.reachable(), key=lambda member: member.age)
    chosen = next((member.cut_for for member in members if member.cut_for), None)
    largest = max((member.largest_tier for member in members), default=0)  # we may have left
    largest_tier = chosen or largest or window // 4 or 1
    membership.change(cut_for=largest_tier)
    return largest_tier


def _return_free_memory() -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
