"""Looks at the source for the whole job, and spreads what it finds. The job's leader does this.

The named datasets are listed ahead by one scan, whose directories go out as they are finished. What
is wanted after that, a new file or directory or one that is in doubt, gets a small scan of its own.
"""

import ctypes
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from milkweed.abi.session import SessionDirectory, meeting_topics
from milkweed.agent.listings.intake import PART_SIZE, Intake
from milkweed.agent.listings.keeping import Keeping
from milkweed.base.files import private_paths
from milkweed.base.threads import Workers, start_thread
from milkweed.catalog import Survey, make_survey
from milkweed.errors import CannotCacheError, Warn
from milkweed.pool import Job, Membership, Peers
from milkweed.pool.messages import (
    Begin,
    ClaimRest,
    End,
    Replies,
    ScannedPart,
    ScanPart,
    SurveyPart,
    SurveyWord,
    Verdict,
    Want,
)
from milkweed.sources import Filter
from milkweed.sources.combined import Scanner, Sources
from milkweed.sources.tree import Helper, Tree

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 2.0  # between surveys that nobody waits for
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


@dataclass(frozen=True)
class _Helper:
    peers: Peers
    node: int

    def __call__(self, order: bytes) -> bytes | None:
        answer = self.peers.ask_once(self.node, ScanPart(order))
        return answer.result if isinstance(answer, ScannedPart) else None


class Surveyor:
    def __init__(
        self,
        session: SessionDirectory,
        sources: Sources,
        job: Job,
        membership: Membership,
        peers: Peers,
        intake: Intake,
        keeping: Keeping,
        warn: Warn,
    ) -> None:
        self._settings, self._state, self._sources = session.settings, session.state, sources
        self._job, self._membership, self._peers = job, membership, peers
        self._intake, self._keeping, self._warn = intake, keeping, warn
        self._filter = Filter(self._settings.include, self._settings.exclude)
        self._off_limits = _our_own_files(session)
        self._is_ready, self._is_awaited = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        self._is_listing_ahead = False
        self._scanner: Scanner | None = None  # of that scan, while it runs
        self._hurried: set[bytes] = set()
        self._files = _Lane(lambda paths: self.survey(paths, ()))
        self._directories = _Lane(lambda paths: self.survey(paths, paths), repeats=False)
        self._renewals = _Lane(lambda paths: self.survey(paths, paths))
        self._renewed: dict[bytes, tuple[float, float]] = {}  # when next, and the pause after that
        self.tree: Tree | None = None  # while the datasets are being listed

    def set_ready(self) -> None:
        """The nodes that start together have met, so there is an audience."""
        self._is_ready.set()

    def take(self, want: Want) -> bool:
        """Returns whether the datasets have been listed."""
        self._membership.merge([want.asker])
        self.list_ahead(is_first=False)
        unlisted = [path for path in want.directories if not self._intake.has_listing(path)]
        if directories := [path for path in unlisted if not self._hurry(path)] + want.changed:
            self._directories.add(directories)
        if renewals := list(filter(self._is_due_a_renewal, want.renewals)):
            self._renewals.add(renewals)
        if want.files:
            self._files.add(want.files).result()
        return bool(self._state.is_listed)

    def _hurry(self, path: bytes) -> bool:
        """Returns whether the scan that lists ahead will bring it."""
        with self._lock:
            if self._is_listing_ahead:
                self._hurried.add(path)
                if self._scanner:
                    self._scanner.hurry(path)
                self._is_awaited.set()
            return self._is_listing_ahead

    def _is_due_a_renewal(self, path: bytes) -> bool:
        """A directory that keeps changing is listed ever more rarely."""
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
        self._is_ready.wait()
        scan, tree = (
            self._begin(is_first=False, alone=alone),
            Tree(list if alone else self._helpers),
        )
        try:
            self._sources.scanner(tree, self._filter, self._off_limits).scan(paths, directories)
            self._publish(scan, tree, alone)
        finally:
            self._spread(End(scan, has_listed_all=False), self._audience(alone))

    # Listing ahead

    def list_ahead(self, is_first: bool) -> None:
        """Starts that, unless it is under way or done. `is_first` says that the job begins with it."""
        with self._lock:
            if self._is_listing_ahead or self._state.is_listed or self._intake.failure:
                return
            self._is_listing_ahead = True
        start_thread(self._list_ahead, is_first)

    def list_virtual_alone(self) -> None:
        """For a node that has missed their survey, and finds nobody to copy it from."""
        scan, tree = self._begin(is_first=False, alone=True), Tree()
        try:
            self._list_virtual(tree)
            self._publish(scan, tree, alone=True)
            self._intake.hear(End(scan, has_listed_all=False))
        except CannotCacheError as error:
            self._intake.hear(End(scan, has_listed_all=False, failure=str(error)))

    def _list_ahead(self, is_first: bool) -> None:
        started, failure = time.monotonic(), None
        with closing(Workers(1)) as worker:
            beginning = worker.submit(self._begin_when_ready, is_first)
            if not is_first or self._keeping.is_wanted:
                beginning.result()
            self.tree = tree = Tree(self._helpers)
            tree.await_helpers = self._is_ready.wait
            try:
                if kept := self._keeping.load(self._largest_tier):
                    self._spread_survey(beginning.result(), kept, self._audience(), is_kept=True)
                else:
                    self._scan_all(tree, beginning)
            except (CannotCacheError, OSError) as error:
                failure = str(error)
                if not self._intake.lacks_virtual_datasets:
                    self._warn(f"cannot list the datasets ahead: {error}")
        self.tree = None
        log.info("scanned %d names in %.2f s", tree.found, time.monotonic() - started)
        del tree
        self._spread(End(beginning.result(), True, failure), self._audience())
        with self._lock:
            self._is_listing_ahead, self._scanner = False, None
            hurried, self._hurried = self._hurried, set()
        if missed := [path for path in hurried if not self._intake.has_listing(path)]:
            self._directories.add(missed)
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)

    def _begin_when_ready(self, is_first: bool) -> int:
        self._is_ready.wait()
        return self._begin(is_first)

    def _scan_all(self, tree: Tree, beginning: Future[int]) -> None:
        if self._settings.has_virtual_datasets:
            self._list_virtual(tree)
            if part := tree.take_finished(leaves_them=self._keeping.is_wanted):
                self._publish(beginning.result(), part)
        with self._lock:
            self._scanner = scanner = self._sources.scanner(tree, self._filter, self._off_limits)
            for path in self._hurried:
                scanner.hurry(path)
        roots = [os.fsencode(each.path) for each in self._settings.datasets if not each.is_virtual]
        with closing(Workers(1)) as scanning:
            scan = scanning.submit(scanner.scan, roots)
            scan.add_done_callback(lambda _: self._is_awaited.set())
            beginning.result()
            pause, is_done = FIRST_PAUSE_SECONDS, False
            while not is_done:
                self._await_news(tree, scan, pause)
                is_done, pause = scan.done(), min(2 * pause, LONGEST_PAUSE_SECONDS)
                if part := tree.take_finished():
                    self._publish(beginning.result(), part)
            scan.result()
        if self._keeping.is_wanted:
            self._sources.prune(tree)
            self._keeping.keep(make_survey(tree, self._largest_tier()), self._largest_tier())

    def _await_news(self, tree: Tree, scan: Future[None], pause: float) -> None:
        """Returns after the pause, or as soon as a directory that is waited for has been finished."""
        deadline = time.monotonic() + pause
        while not scan.done() and (left := deadline - time.monotonic()) > 0:
            self._is_awaited.clear()
            with self._lock:
                self._hurried = {
                    path for path in self._hurried if not self._intake.has_listing(path)
                }
                is_awaited = bool(self._hurried)
                if is_awaited and tree.has_just_finished(self._hurried):
                    return
            self._is_awaited.wait(min(left, 0.005) if is_awaited else left)

    def _list_virtual(self, tree: Tree) -> None:
        for warning in self._sources.list_virtual(tree, self._filter, self._off_limits):
            self._warn(warning)

    # Telling the others

    def _audience(self, alone: bool = False) -> list[int]:
        """Nodes that show a virtual dataset at another path have a leader of their own."""
        paths, me = self._membership.me.paths, self._job.me
        mates = [] if alone else self._job.mates()
        return [me, *(m.token for m in mates if m.is_live and m.paths == paths and m.token != me)]

    def _helpers(self) -> list[Helper]:
        return [
            _Helper(self._peers, node)
            for node in self._audience()[1:]
            if self._job.is_reachable(node)
        ]

    def _largest_tier(self) -> int:
        self._is_ready.wait()
        return self._membership.me.cut_for

    def _spread(self, word: SurveyWord, audience: Collection[int]) -> Replies:
        return self._job.spread(word, audience, self._intake.hear)

    def _begin(self, is_first: bool, alone: bool = False) -> int:
        scan = int.from_bytes(os.urandom(7))
        self._spread(Begin(scan, is_first), self._audience(alone))
        return scan

    def _publish(self, scan: int, tree: Tree, alone: bool = False) -> None:
        for warning in self._sources.prune(tree):
            self._warn(warning)
        self._spread_survey(scan, make_survey(tree, self._largest_tier()), self._audience(alone))

    def _spread_survey(
        self, scan: int, survey: Survey, audience: list[int], is_kept: bool = False
    ) -> None:
        self._intake.expect_own(survey)
        replies, size = Replies(), len(survey.content)
        step = PART_SIZE if len(audience) > 1 else size
        for at in range(0, size, step):
            content = bytes(survey.content[at : at + step]) if len(audience) > 1 else b""
            part = SurveyPart(scan, survey.id, at, content, is_last=at + step >= size)
            replies |= self._spread(part, [n for n in audience if n not in replies.silent])
        audience = [node for node in audience if node not in replies.silent]
        if replies.yes:
            self._spread(ClaimRest(survey.id), audience)
        writers = {mate.token for mate in self._job.mates() if mate.is_live and mate.may_write}
        objections = sorted(replies.doubts), sorted(replies.being_written)
        self._spread(Verdict(survey.id, *objections, writers.issubset(audience), is_kept), audience)


def _our_own_files(session: SessionDirectory) -> list[Path]:
    """These change behind the shim's back, so they are left out if they lie in a dataset."""
    settings = session.settings
    paths = [session.path.parent, settings.stats, settings.log, settings.trace]
    paths += [path for tier in settings.tiers for path in private_paths(tier.path)]
    if pool := settings.pool_directory:
        paths += [path for topic in meeting_topics(settings) for path in private_paths(pool, topic)]
    return [path for path in paths if path]
