"""Takes surveys into this node's catalog, whichever node has made them.

A survey comes in parts. It is then merged, its copies are adopted, and coherence checks it. Its files
may be copied only after its outcome has come, which has the objections of all nodes.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from milkweed.abi import pump
from milkweed.abi.layout import COARSE_TICK_MS, FINE_TICK_MS, VIRTUAL_DEVICE, Flag, Mark
from milkweed.agent.cache import Cache
from milkweed.base.console import printable
from milkweed.base.threads import start_thread
from milkweed.catalog import Catalog, LocalView, Snapshot, Survey, load_snapshot
from milkweed.coherence import Coherence, ScanStart
from milkweed.errors import CannotCacheError, Warn
from milkweed.pool import Job
from milkweed.pool.messages import (
    Begin,
    ClaimRest,
    End,
    GetSnapshot,
    Replies,
    SnapshotPart,
    SurveyOutcome,
    SurveyPart,
    SurveyWord,
)

PART_SIZE = 2 << 20  # A survey travels in parts of this size.
OPENING_SECONDS = 5.0  # A survey waits this long for a node that is still starting.
SETTLING_SECONDS = 5.0  # A read waits this long for a surveyed file to be settled.
LOST_OUTCOME_SECONDS = 10.0  # Nobody waits for an outcome that has been due for this long.
SECOND = 10**9
Result = TypeVar("Result")
log = logging.getLogger(__name__)


@dataclass
class _Unsettled:
    """A survey that has been merged."""

    ids: NDArray[np.uint32]
    flags: NDArray[np.uint8]
    began: ScanStart
    partial_units: list[int]
    merged_at: float
    is_kept: bool
    awaits_a_tick: bool = False  # its outcome has come, and only fresh files are left


class Intake:
    def __init__(
        self,
        catalog: Catalog,
        local_view: LocalView,
        cache: Cache,
        coherence: Coherence,
        job: Job,
        warn: Warn,
    ) -> None:
        self._catalog, self._cache, self._coherence = catalog, cache, coherence
        self._job, self._warn, self._local_view = job, warn, local_view
        self._growing, self._changed = threading.Lock(), threading.Condition()
        self._is_open = threading.Event()
        self._scans: dict[int, ScanStart] = {}
        self._arriving: dict[int, bytearray | memoryview] = {}
        self._unsettled: dict[int, _Unsettled] = {}
        self._being_written: set[int] = set()
        self._snapshots: dict[int, Snapshot] = {}
        self._was_at_the_start, self._patient_until = False, 0.0
        self._unclaimed: tuple[list[int], ...] = ()  # the units that this node had before it placed
        self.heard_at = 0.0
        self.too_large: set[bytes] = set()  # directories that the leader has no memory to list
        self.kept: tuple[int, NDArray[np.uint32]] | None = None  # the kept survey's id and entries
        self.failure: str | None = None  # why a virtual dataset cannot be shown

    # Starting

    def recover(self) -> None:
        """Takes over the catalog of an agent that has died."""
        with self._growing:
            self._catalog.rebuild_hash_table()
            self._take_over_catalog()

    def catch_up(self, older_nodes: list[int]) -> None:
        """Copies the catalog of the first of these nodes that answers, if this one came late."""

        def read_from(node: int, offset: int) -> bytes:
            answer = self._job.ask(node, GetSnapshot(self._job.me, offset))
            if not isinstance(answer, SnapshotPart) or not answer.content:
                raise ConnectionError
            return answer.content

        for node in () if self._was_at_the_start else older_nodes:
            with suppress(ConnectionError), self._growing:
                load_snapshot(self._catalog, lambda offset: read_from(node, offset))  # noqa: B023
                self._job.ask(node, GetSnapshot(self._job.me, 1 << 62))
                self._take_over_catalog()
                return

    def _take_over_catalog(self) -> None:
        """Adopts a whole catalog. Virtual files are settled here, as no outcome may come for them."""
        self._unclaimed = self._follow_growth()
        catalog = self._catalog
        is_new = catalog.marks & Mark.OUTDATED == 0
        virtual = np.flatnonzero((catalog.entries["device"] == VIRTUAL_DEVICE) & is_new)
        self._settle(virtual.astype(np.uint32))

    def open(self) -> None:
        """Lets surveys in. This node must already take part in placement."""
        for units in self._unclaimed:
            self._cache.claim(units)
        self._is_open.set()

    def give_snapshot(self, asked: GetSnapshot) -> SnapshotPart:
        if not asked.offset:
            ticking = {key for key, each in self._unsettled.copy().items() if each.awaits_a_tick}
            self.wait_for(lambda: ticking.isdisjoint(self._unsettled.copy()), SETTLING_SECONDS)
            with self._growing:
                self._snapshots[asked.asker] = Snapshot(self._catalog)
        snapshot = self._snapshots.get(asked.asker)
        if not (content := snapshot.read(asked.offset, PART_SIZE) if snapshot else b""):
            self._snapshots.pop(asked.asker, None)
        return SnapshotPart(content)

    # Surveys

    def hear(self, word: SurveyWord) -> Replies:
        self.heard_at = time.monotonic()
        if isinstance(word, Begin):
            self._was_at_the_start |= word.is_first and not self._is_open.is_set()
            self._scans[word.scan] = self._coherence.begin_scan(word.is_first)
            return Replies()
        if not self._await_opening():
            return Replies(silent=frozenset([self._job.me]))
        try:
            match word:
                case SurveyPart():
                    return self._take_part(word)
                case ClaimRest(survey):
                    self._cache.claim(self._unsettled[survey].partial_units)
                case SurveyOutcome():
                    self._take_outcome(word)
                case End():
                    self._end(word)
        except KeyError:  # this node has missed an earlier word
            return Replies(silent=frozenset([self._job.me]))
        except CannotCacheError as error:
            self._tell_of(error)
            return Replies(silent=frozenset([self._job.me]))
        return Replies()

    def _await_opening(self) -> bool:
        """Returns whether surveys may come in. It waits briefly, since it holds up the other nodes."""
        self._patient_until = self._patient_until or time.monotonic() + OPENING_SECONDS
        is_open = self._is_open.wait(max(self._patient_until - time.monotonic(), 0))
        self._was_at_the_start &= is_open
        return is_open

    def _tell_of(self, error: CannotCacheError) -> None:
        if self.lacks_virtual_datasets:
            self._fail(str(error))
        else:
            self._warn(str(error), "catalog", fallback="further files are read from the source")

    def expect_own(self, survey: Survey) -> None:
        """Spares the node that has made a survey a second copy of it."""
        self._arriving[survey.id] = survey.content

    def _take_part(self, part: SurveyPart) -> Replies:
        if not part.offset:
            self._arriving.setdefault(part.survey, bytearray())
        if isinstance(content := self._arriving[part.survey], bytearray):
            content[part.offset :] = part.content
        if not part.is_last:
            return Replies()
        del self._arriving[part.survey]
        survey = Survey(memoryview(content), is_ours=isinstance(content, memoryview))
        # The promise of --immutable holds for a listing that began before this node came, too.
        began = self._scans.get(part.scan) or ScanStart(self._catalog.setup.is_immutable, second=1)
        with self._growing:
            ids = self._catalog.add(survey, time.time_ns() if part.is_kept else survey.scanned_at)
            merged = _Unsettled(
                ids, survey.entries["flags"].copy(), began, [], time.monotonic(), part.is_kept
            )
            self._unsettled[survey.id] = merged
            whole_units, merged.partial_units = self._follow_growth()
        self._cache.claim(whole_units)
        return self._coherence.check_survey(ids, began) | Replies(yes=bool(merged.partial_units))

    def _follow_growth(self) -> tuple[list[int], list[int]]:
        growth = self._catalog.index_growth()
        self._local_view.follow(growth.entries)
        return self._cache.adopt(growth)

    def _take_outcome(self, outcome: SurveyOutcome) -> None:
        survey, entries = self._unsettled[outcome.survey], self._catalog.entries
        began = survey.began if outcome.is_trusted else survey.began._replace(generation=0)
        ids, flags = survey.ids, survey.flags
        if survey.is_kept:
            self.kept = outcome.survey, ids
            is_promised = self._catalog.are_promised(ids)  # what its links lead to may not be
            ids, flags = ids[is_promised], flags[is_promised]
        self._coherence.believe(ids, flags, began, outcome.doubts)
        hashes = entries["hash"][survey.ids]
        is_closed = ~np.isin(hashes, np.array(outcome.being_written, np.uint64))
        with self._changed:
            reopened = np.isin(hashes, np.array(list(self._being_written), np.uint64))
            self._being_written.difference_update(hashes[reopened].tolist())
            self._being_written.update(outcome.being_written)
        is_fresh = survey.flags & (Flag.FRESH | Flag.KNOWN) == Flag.FRESH | Flag.KNOWN
        fresh = survey.ids[is_closed & is_fresh]
        fresh = fresh[entries["device"][fresh] != VIRTUAL_DEVICE]
        self._settle(np.setdiff1d(survey.ids[is_closed], fresh, assume_unique=True))
        if len(fresh):
            survey.awaits_a_tick = True
            start_thread(self._settle_after_a_tick, outcome.survey, fresh)
        else:
            self._forget(outcome.survey)

    def _settle_after_a_tick(self, survey: int, ids: NDArray[np.uint32]) -> None:
        """Settles fresh files after a clock tick, when any later change would move their ctime. The
        wait is never longer, though the source's clock may be ahead."""
        ctimes = self._catalog.entries["ctime"][ids]
        tick = (FINE_TICK_MS if (ctimes % SECOND).all() else COARSE_TICK_MS) / 1000
        since_merged = time.monotonic() - self._unsettled[survey].merged_at
        time.sleep(max(tick - max(time.time() - int(ctimes.max()) / SECOND, since_merged), 0))
        self._settle(ids)
        self._forget(survey)

    def _settle(self, ids: NDArray[np.uint32]) -> None:
        pump.settle_entries(self._catalog.view, ids.ctypes.data, len(ids))
        with self._changed:
            self._changed.notify_all()

    def _forget(self, survey: int) -> None:
        with self._changed:
            self._unsettled.pop(survey, None)
            self._changed.notify_all()

    def _end(self, end: End) -> None:
        self._scans.pop(end.scan, None)
        if end.too_large:
            with self._changed:
                self.too_large.update(end.too_large)
                self._changed.notify_all()
            self._warn(
                f"'{printable(os.fsdecode(end.too_large[0]))}' has too many files to list within the "
                "job's memory, so its small ones are read from the source: give the job more memory",
                "catalog",
            )
        if end.failure and self.lacks_virtual_datasets:
            self._fail(end.failure)
        elif end.has_listed_ahead:
            self.note_as_listed(end.is_complete)

    def _fail(self, reason: str) -> None:
        with self._changed:
            self.failure = reason
            self._changed.notify_all()

    def note_as_listed(self, is_complete: bool = False) -> None:
        if not self.lacks_virtual_datasets and not self._catalog.status.is_listed:
            if is_complete:
                self._cache.drop_outdated()
            log.info(
                "listed %d names in %d units", len(self._catalog.entries), len(self._catalog.units)
            )
            with self._changed:
                self._catalog.status.is_listed = True
                self._changed.notify_all()

    # Questions

    @property
    def lacks_virtual_datasets(self) -> bool:
        session = self._catalog.session
        return bool(
            session.setup.has_virtual_datasets and not session.findings.devices[VIRTUAL_DEVICE]
        )

    @property
    def has_virtual_listings(self) -> bool:
        """Says whether any virtual datasets are in the catalog, and their files may be copied."""
        if not self._catalog.setup.has_virtual_datasets:
            return True
        devices = self._catalog.entries["device"]
        pending = [devices[each.ids] for each in list(self._unsettled.values())]
        return not self.lacks_virtual_datasets and not any(
            VIRTUAL_DEVICE in each for each in pending
        )

    def has_listing(self, path: bytes) -> bool:
        """Returns whether the directory has one whose outcome has come."""
        if (entry := self._catalog.find(path)) is None or not self._catalog.is_listed(entry):
            return False
        directory = self._catalog.view.directories[self._catalog.view.entries[entry].link]
        return bool(directory.listed_at) or not self.will_settle(entry)

    def will_settle(self, entry: int) -> bool:
        if int(self._catalog.view.entries[entry].hash) in self._being_written:
            return False
        since, surveys = time.monotonic() - LOST_OUTCOME_SECONDS, list(self._unsettled.values())
        return any(survey.merged_at > since and entry in survey.ids for survey in surveys)

    def await_outcome(self, entry: int) -> bool:
        """Returns whether the entry may be copied, once an outcome that is on its way has come."""
        may_copy = partial(self._catalog.may_copy, entry)
        self.wait_for(lambda: may_copy() or not self.will_settle(entry), SETTLING_SECONDS)
        return may_copy()

    def await_settling(self) -> None:
        self.wait_for(lambda: not self._unsettled, 2 * COARSE_TICK_MS / 1000)

    def wait_for(self, condition: Callable[[], Result], seconds: float | None) -> Result:
        """Waits for the condition, which is tried again after each survey's outcome."""
        with self._changed:
            return self._changed.wait_for(condition, seconds)
