"""Looks at the source for the whole job. The job's leader does this.

The named datasets are listed ahead. What is wanted besides, a file, a directory or a tree, gets a scan
of its own.
"""

import ctypes
import glob
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from milkweed.abi.session import SessionDirectory, meeting_names
from milkweed.abi.settings import Dataset
from milkweed.agent.listings.intake import Intake
from milkweed.agent.listings.keeping import Keeping
from milkweed.agent.listings.publisher import Publisher
from milkweed.agent.listings.tree_scan import TreeScan
from milkweed.base.console import printable
from milkweed.base.files import private_paths
from milkweed.base.memory_limits import memory_limit
from milkweed.base.threads import Workers, start_thread
from milkweed.catalog import is_in_packages, make_survey
from milkweed.errors import CannotCacheError, Warn
from milkweed.pool.messages import End, Want
from milkweed.sources import Filter
from milkweed.sources.combined import Sources
from milkweed.sources.tree import Tree
from milkweed.store.room.allowance import most_new_names

# An open waits only so long for its survey, which may be stuck behind another mount's.
FILE_SECONDS = 5.0
# The pause between a changing directory's listings doubles within these bounds.
FIRST_RENEWAL_SECONDS, RAREST_RENEWAL_SECONDS = 4.0, 3600.0
log = logging.getLogger(__name__)


class _Lane:
    """Works on all the paths that have come meanwhile as one batch."""

    def __init__(self, work: Callable[[set[bytes]], None], repeats: bool = True) -> None:
        """Unless it `repeats`, a path that comes while it is being worked on counts as done."""
        self._work, self._worker, self._lock = work, Workers(1), threading.Lock()
        self._repeats = repeats
        self._waiting: set[bytes] = set()
        self._next: Future[None] | None = None

    def add(self, paths: Iterable[bytes]) -> Future[None]:
        with self._lock:
            self._waiting.update(paths)
            self._next = self._next or self._worker.submit(self._take_batch)
            return self._next

    def _take_batch(self) -> None:
        with self._lock:
            batch, self._waiting, self._next = self._waiting, set(), None
        try:
            if batch:
                self._work(batch)
        except (CannotCacheError, OSError) as error:
            log.warning("cannot survey %r: %s", min(batch), error)
        except Exception:
            log.exception("failed to survey")
        with self._lock:
            self._waiting -= set() if self._repeats else batch


class Surveyor:
    def __init__(
        self,
        session: SessionDirectory,
        sources: Sources,
        publisher: Publisher,
        intake: Intake,
        keeping: Keeping,
        warn: Warn,
    ) -> None:
        self._settings, self._state, self._sources = session.settings, session.state, sources
        self._status = session.status
        self._publisher, self._intake, self._keeping, self._warn = publisher, intake, keeping, warn
        self._filter = Filter(self._settings.include, self._settings.exclude)
        self._off_limits = _our_own_files(session)
        self._lock, self._is_listing_ahead = threading.Lock(), False
        self._memory_limit = memory_limit()
        self._tree_scans: list[TreeScan] = []
        self._files = _Lane(lambda paths: self.survey(paths, ()))
        self._directories = _Lane(self._list_directories, repeats=False)
        self._renewals = _Lane(lambda paths: self.survey(paths, paths))
        self._trees = _Lane(self._list_trees, repeats=False)
        self._renewed: dict[bytes, tuple[float, float]] = {}  # when next, and the pause after that

    @property
    def tree(self) -> Tree | None:
        """Returns what has been found so far, while the named datasets are being listed."""
        scans = list(self._tree_scans) if self._is_listing_ahead else []
        return max((scan.tree for scan in scans), key=lambda tree: tree.found, default=None)

    def take(self, want: Want) -> bool:
        """Returns whether the datasets have been listed."""
        self.list_ahead(is_first=False)
        if trees := [path for path in want.trees if not self._hurry(path)]:
            self._trees.add(trees)
        unlisted = [path for path in want.directories if not self._intake.has_listing(path)]
        if directories := [path for path in unlisted + want.changed if not self._hurry(path)]:
            self._directories.add(directories)
        if renewals := list(filter(self._is_due_a_renewal, want.renewals)):
            self._renewals.add(renewals)
        if want.files:
            wait([self._files.add(want.files)], FILE_SECONDS)
        return bool(self._status.is_listed)

    def _hurry(self, path: bytes) -> bool:
        """Returns whether a scan that is under way will bring it."""
        with self._lock:
            return any(scan.hurry(path) for scan in self._tree_scans)

    def _is_due_a_renewal(self, path: bytes) -> bool:
        """Returns whether to list it again. One that keeps changing is listed ever more rarely."""
        now = time.monotonic()
        due_at, pause = self._renewed.get(path, (0.0, FIRST_RENEWAL_SECONDS))
        if now < due_at:
            return False
        pause = FIRST_RENEWAL_SECONDS if now > due_at + 4 * pause else pause
        self._renewed[path] = now + pause, min(2 * pause, RAREST_RENEWAL_SECONDS)
        return True

    # Small scans

    def survey(
        self, paths: Collection[bytes], directories: Collection[bytes], alone: bool = False
    ) -> None:
        """Describes these names, and lists those that are among the directories."""
        publisher = self._publisher
        scan, tree = publisher.begin(alone=alone), self._new_tree(alone)
        try:
            self._sources.scanner(tree, self._filter, self._off_limits).scan(paths, directories)
            publisher.publish(scan, tree, alone)
        finally:
            publisher.end(End(scan, too_large=tuple(tree.too_large)), alone)

    def _new_tree(self, alone: bool = False) -> Tree:
        tree = Tree(list if alone else self._publisher.helpers)
        tree.most_names = most_new_names(self._memory_limit, self._state.catalog.entry_count)
        return tree

    def _list_directories(self, paths: set[bytes]) -> None:
        """Lists them, with a package's bytecode, which Python opens straight after its listing."""
        bytecode = {path + b"/__pycache__" for path in paths if is_in_packages(path)}
        self.survey(paths, paths | bytecode)

    # Whole trees

    @contextmanager
    def _tree_scan(
        self, roots: Sequence[bytes], lists_all: bool, passes_over: Callable[[bytes], bool]
    ) -> Iterator[TreeScan]:
        tree = self._new_tree()
        tree.await_helpers = self._publisher.is_ready.wait
        scanner = self._sources.scanner(tree, self._filter, self._off_limits)
        scanner.skips_seldom_read, scanner.passes_over = not lists_all, passes_over
        scanner.keeps_files = False
        scan = TreeScan(tree, scanner, roots, self._intake.has_listing)
        with self._lock:
            self._tree_scans.append(scan)
        try:
            yield scan
        finally:
            with self._lock:
                self._tree_scans.remove(scan)
            if tree.too_large:
                self._publisher.end(End(self._publisher.begin(), too_large=tuple(tree.too_large)))
            if missed := scan.still_awaited():
                self._directories.add(missed)

    def _list_trees(self, roots: set[bytes]) -> None:
        def has_listing(path: bytes) -> bool:
            return path not in roots and self._intake.has_listing(path)

        with self._tree_scan(sorted(roots), False, has_listing) as tree_scan:
            scan = self._publisher.begin()
            try:
                tree_scan.run(partial(self._publisher.publish, scan))
            finally:
                self._publisher.end(End(scan))
        _return_free_memory()

    # The named datasets

    def list_ahead(self, is_first: bool) -> None:
        """Starts listing the datasets, once. `is_first` says that the job begins with this."""
        with self._lock:
            if self._is_listing_ahead or self._status.is_listed or self._intake.failure:
                return
            self._is_listing_ahead = True
        start_thread(self._list_ahead, is_first)

    def list_virtual_alone(self) -> None:
        """Lists the virtual datasets for this node alone, which missed their survey and has no copy."""
        scan, tree, failure = self._publisher.begin(alone=True), Tree(), None
        try:
            self._list_virtual(tree)
            self._publisher.publish(scan, tree, alone=True)
        except CannotCacheError as error:
            failure = str(error)
        self._publisher.end(End(scan, failure=failure), alone=True)

    def _list_ahead(self, is_first: bool) -> None:
        started, failure, is_complete = time.monotonic(), None, False
        with closing(Workers(1)) as worker:
            beginning = worker.submit(self._publisher.begin, is_first)
            try:
                is_complete = self._list_datasets(beginning, may_start_early=is_first)
            except (CannotCacheError, OSError) as error:
                failure = str(error)
                if not self._intake.lacks_virtual_datasets:
                    self._warn(f"cannot list the datasets ahead: {error}")
        _return_free_memory()
        log.info("scanned in %.2f s", time.monotonic() - started)
        self._publisher.end(End(beginning.result(), True, is_complete, failure))
        self._is_listing_ahead = False

    def _list_datasets(self, beginning: Future[int], may_start_early: bool) -> bool:
        """Returns whether nothing has been left for later."""
        settings, keeping = self._settings, self._keeping
        rest = tuple(each for each in settings.datasets if each not in keeping.datasets)
        kept_roots = {os.path.realpath(root) for root in _roots_of(keeping.datasets)}
        with ExitStack() as stack:
            of_kept = stack.enter_context(
                self._tree_scan(_roots_of(keeping.datasets), True, _never)
            )
            # The way to a kept dataset may have changed, so that is looked at too.
            roots = [] if settings.immutable else _roots_of(settings.datasets)
            of_rest = stack.enter_context(
                self._tree_scan(roots, settings.is_staging, kept_roots.__contains__)
            )
            if keeping.datasets or not may_start_early:
                beginning.result()
            if kept := keeping.load(self._publisher.largest_tier):
                self._publisher.publish_survey(beginning.result(), kept, is_kept=True)
            work = [(of_kept, keeping.datasets, True)] if keeping.datasets and not kept else []
            work += [(of_rest, rest, False)] if roots or rest else []
            with closing(Workers(2)) as workers:
                workers.map(lambda each: self._scan(beginning, *each), work)
            is_complete = bool(settings.datasets) and of_rest.scanner.passed_over <= kept_roots
            is_complete &= not (of_rest.tree.is_cut_short or of_kept.tree.is_cut_short)
        self._warn_of_unmatched_globs(has_seen_all=is_complete and not kept)
        return is_complete

    def _scan(
        self, beginning: Future[int], scan: TreeScan, datasets: Sequence[Dataset], is_to_keep: bool
    ) -> None:
        def publish(part: Tree) -> None:
            self._publisher.publish(beginning.result(), part)

        if any(dataset.is_virtual for dataset in datasets):
            self._list_virtual(scan.tree)
            scan.tree.most_names += scan.tree.found  # a job cannot do without these
            if part := scan.tree.take_finished(leaves_them=is_to_keep):
                publish(part)
        scan.scanner.keeps_files = is_to_keep
        scan.run(publish)
        if is_to_keep and not scan.tree.is_cut_short:
            self._sources.prune(scan.tree)
            largest_tier = self._publisher.largest_tier()
            self._keeping.keep(make_survey(scan.tree, largest_tier), largest_tier)

    def _list_virtual(self, tree: Tree) -> None:
        for warning in self._sources.list_virtual(tree, self._filter, self._off_limits):
            self._warn(warning)

    def _warn_of_unmatched_globs(self, has_seen_all: bool) -> None:
        """Warns of idle globs. Where the listing has gaps, only an absolute glob can be judged."""
        starts = ["", *(str(each.path) for each in self._settings.datasets)]
        for pattern in sorted(self._filter.unmatched):
            is_placed = pattern.startswith("/") and "**" not in pattern
            if is_placed and not self._settings.has_virtual_datasets:
                places = (glob.escape(start) + pattern for start in starts)
                is_idle = not any(glob.glob(place, include_hidden=True) for place in places)
            else:
                is_idle = has_seen_all
            if is_idle:
                option = "--include" if pattern in self._settings.include else "--exclude"
                self._warn(f"{option} '{printable(pattern)}' matches nothing")


def _roots_of(datasets: Iterable[Dataset]) -> list[bytes]:
    return [os.fsencode(each.path) for each in datasets if not each.is_virtual]


def _return_free_memory() -> None:
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def _never(_: bytes) -> bool:
    return False


def _our_own_files(session: SessionDirectory) -> list[Path]:
    """Returns the paths that we write unseen by the shim. A dataset's listing leaves them out."""
    settings = session.settings
    paths = [session.path.parent, settings.stats, settings.log, settings.trace]
    paths += [path for tier in settings.tiers for path in private_paths(tier.path)]
    if pool := settings.pool_directory:
        paths += [
            path for ending in meeting_names(settings) for path in private_paths(pool, ending)
        ]
    return [path for path in paths if path]
