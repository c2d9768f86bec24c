"""Carries doubts between the nodes of a job, and keeps this node's lease.

A shim answers from the catalog only for an entry that was seen after every doubt that covers it
(native/include/doubt.h), and only under the lease. Anything else it checks against the source, so
a doubt or a lost lease costs a call for each open, and never a copy.

Invariants that an edit must keep:
- `announce` returns only when each other node has the doubt, or has no lease that rests on this one.
- A node that has missed a doubt is *behind*. This node promises nothing until it has had that one
  doubt everything.
- A survey is believed only once every node has checked it. That check makes the next doubt about its
  entries news again, and reports those that were raised since shortly before the survey began.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milkweed.abi import layout, pump
from milkweed.abi.layout import DOUBTS_A_RUN, GONE, LEASE_MS, TIMELESS, Scope
from milkweed.base.threads import KeyedLock
from milkweed.catalog import Catalog
from milkweed.coherence.lease import JobView, Lease, view_of_job
from milkweed.coherence.writers import Writers
from milkweed.pool import Job
from milkweed.pool.messages import (
    CoherenceWord,
    Doubt,
    Doubted,
    Observation,
    Observed,
    Replies,
    Round,
    WhoChanged,
)

EVERYTHING = 0, Scope.ENTRY
# A doubt comes before its change, so a survey that begins within this time may still miss that.
QUIET_SECONDS = 3
MOST_OBSERVATIONS = 1 << 16  # The leader remembers this many observed changes.
TIMELESS_MS = 200  # A change with no time of its own counts as a new one after this long.
MOST_OBJECTIONS = 10_000  # With more objections than this, everything is doubted.
Ids = NDArray[np.uint32]


class ScanStart(NamedTuple):
    """When a scan began, as this node counts."""

    generation: int  # 0 if this node was not there, and so cannot believe what it finds
    second: int


class Coherence:
    """Keeps one node's doubts and lease. `now` gives monotonic milliseconds; `sleep` takes seconds."""

    def __init__(
        self,
        catalog: Catalog,
        job: Job,
        writers: Writers,
        expected_nodes: int,
        now: Callable[[], int],
        sleep: Callable[[float], None],
    ) -> None:
        self._catalog, self._job, self._writers = catalog, job, writers
        self._expected, self._now, self._sleep = expected_nodes, now, sleep
        self._session, self._trust = catalog.session, catalog.trust
        self._lease, self._lock = Lease(), threading.Lock()
        self._has_started = self._has_unseen_writer = False
        self._round, self._was_complete = 0, False
        self._up_to_date: frozenset[int] | None = None  # None until this node announces anything
        self._announcing: list[frozenset[int]] = []  # to whom, for each that is under way
        self._survey_checks = 0
        self._ended: set[int] = set()
        self._known_gone: frozenset[int] = frozenset()
        self._observations: OrderedDict[Observation, int] = OrderedDict()
        self._one_observation = KeyedLock()

    def start(self, is_restart: bool) -> None:
        """Begins to take part. The catalog must have what the job knew before this node came."""
        if is_restart and self._trust.doubt_count:
            self._trust.is_untold = True  # the last agent may have died while it was telling
        elif len(self._catalog.entries) > 1:
            if not self._session.setup.is_immutable:
                self._raise_here([EVERYTHING])  # a new job must not inherit an old one's view
            entries = np.arange(len(self._catalog.entries), dtype=np.uint32)
            self.announce(self._objections(entries, since=1))
        self._has_started = True

    def _job_view(self) -> JobView:
        return view_of_job(self._job.job_nodes(), self._expected, self._ended)

    # Doubts

    def _raise_here(self, doubts: Iterable[Doubt]) -> list[Doubt]:
        """Raises doubts on this node. Returns those that are news to the other nodes."""
        return [doubt for doubt in doubts if pump.raise_doubt(self._catalog.view, *doubt)]

    def announce(self, doubts: Collection[Doubt]) -> None:
        """Raises doubts on every node of the job."""
        if not (news := self._raise_here(doubts)):
            return
        with self._lock:
            survey_checks, audience = self._survey_checks, frozenset(self._job_view().live)
            self._announcing.append(audience)
        silent = audience
        try:
            silent = self._job.spread(Doubted(news), audience - {self._job.me}, self.hear).silent
        finally:
            with self._lock:
                self._announcing.remove(audience)
                told = audience - silent
                self._up_to_date = told if self._up_to_date is None else self._up_to_date & told
        if silent:
            self._sleep(max(self._trust.promised_until - self._now(), 0) / 1000)
        with self._lock:
            for doubt in news if survey_checks == self._survey_checks else ():
                pump.mark_as_told(self._catalog.view, *doubt)

    def hear(self, word: CoherenceWord) -> Replies:
        match word:
            case Doubted(doubts):
                self._raise_here(doubts)
            case Round() if not self._take_part(word):
                return Replies(silent=frozenset([self._job.me]))
            case WhoChanged(observation):
                is_ours = pump.claims_change(self._session, layout.Observation(*observation))
                return Replies(yes=is_ours or observation[0] in self._writers.now().paths)
        return Replies()

    def see(self, observation: Observation, asks_leader: bool = True) -> None:
        """Doubts all below a changed name that a program has seen, unless the job made the change."""
        leader = self._job.leader()
        if asks_leader and leader != self._job.me and self._job.ask(leader, Observed(observation)):
            return
        with self._one_observation(observation):
            # With no time of its own, the same observation may be of another change a moment later.
            is_timeless, known_at = (
                observation[2] in (GONE, TIMELESS),
                self._observations.get(observation),
            )
            if known_at and not (is_timeless and self._now() > known_at + TIMELESS_MS):
                return
            if not self._job.spread(WhoChanged(observation), self._job_view().live, self.hear).yes:
                self.announce([(observation[1], Scope.FLAGGED)])
            self._observations[observation] = self._now()
            if len(self._observations) > MOST_OBSERVATIONS:
                self._observations.popitem(last=False)

    # Surveys

    def begin_scan(self, is_first: bool) -> ScanStart:
        if is_first:
            return ScanStart(generation=1, second=1)
        second = max(pump.current_second() - QUIET_SECONDS, 1)
        return ScanStart(pump.take_generation(self._session), second)

    def check_survey(self, ids: Ids, began: ScanStart) -> Replies:
        """Returns this node's objections to a survey that the catalog has just taken in."""
        for _, doubts in self._unseen_runs():
            self._raise_here(doubts)
        with self._lock:
            self._survey_checks += 1
        doubts = self._objections(ids, began.second)
        written = frozenset(self._writers.among(self._catalog.entries, ids))
        return Replies(
            doubts=frozenset(doubts) | {(each, Scope.ENTRY) for each in written},
            being_written=written,
        )

    def _objections(self, ids: Ids, since: int) -> list[Doubt]:
        scopes = np.empty(len(ids), np.uint8)
        pump.find_objections(
            self._catalog.view, ids.ctypes.data, len(ids), since, scopes.ctypes.data
        )
        if len(found := np.flatnonzero(scopes)) > MOST_OBJECTIONS:
            return [EVERYTHING]
        hashes = self._catalog.entries["hash"][ids[found]].tolist()
        pairs = zip(hashes, scopes[found].tolist(), strict=True)
        return [(each, scope) for each, bits in pairs for scope in Scope if bits >> scope & 1]

    def believe(
        self, ids: Ids, flags: NDArray[np.uint8], began: ScanStart, objections: Iterable[Doubt]
    ) -> None:
        """Believes a survey's entries, but for the objections. `flags` are the survey's own."""
        view = self._catalog.view
        for doubt in objections:
            pump.stamp_objection(view, *doubt)
        pump.believe_entries(view, ids.ctypes.data, flags.ctypes.data, len(ids), began.generation)

    # The lease

    @property
    def has_lease(self) -> bool:
        return bool(self._trust.lease_until > self._now())

    def step(self) -> None:
        """Does what is due twice a second."""
        for (run, pid), doubts in self._unseen_runs():
            if pump.has_process_ended(pid):
                self.announce(doubts)
                pump.free_unseen_run(run, pid)
        job_view = self._job_view()
        self._bring_up_to_date(job_view)
        if next(filter(self._job.is_reachable, job_view.live), None) == self._job.me:
            self._round += 1
            round_ = Round(self._job.me, self._round, job_view.digest, self._was_complete)
            silent = self._job.spread(round_, job_view.live, self.hear).silent
            self._was_complete = not silent & job_view.writers

    def _behind(self, job_view: JobView) -> frozenset[int]:
        others = frozenset(job_view.live) - {self._job.me}
        return frozenset() if self._up_to_date is None else others - self._up_to_date

    def _bring_up_to_date(self, job_view: JobView) -> None:
        with self._lock:
            if self._trust.is_untold:
                self._trust.is_untold, self._up_to_date = False, frozenset()
                self._raise_here([EVERYTHING])
            behind, before = self._behind(job_view), self._up_to_date
        if behind:
            silent = self._job.spread(Doubted([EVERYTHING]), behind, self.hear).silent
            with self._lock:
                if before is not None and self._up_to_date is before:  # If not, it missed another.
                    self._up_to_date = before | (behind - silent)

    def _take_part(self, round_: Round) -> bool:
        """Takes the lease that the round grants. Returns whether this node gives its promise."""
        now = self._now()
        with self._lock:
            job_view = self._job_view()
            if job_view.gone_untold - self._known_gone:
                self._raise_here([EVERYTHING])
                self._known_gone = job_view.gone_untold
            if not (
                self._has_started and job_view.is_whole and job_view.digest == round_.job_nodes
            ):
                self._lease.break_off()
                return False
            until = self._lease.hear(round_, now)
            if not (self._trust.is_untold or self._has_unseen_writer):
                self._trust.lease_until = max(self._trust.lease_until, until)
            has_told_all = not self._behind(job_view) and all(
                audience.issuperset(job_view.live) for audience in self._announcing
            )
            if len(job_view.live) == 1:
                return True  # no other node's lease rests on this one
            return has_told_all and bool(pump.extend_promise(self._session, now + LEASE_MS))

    def why_no_lease(self) -> str | None:
        """Returns words for the user, if a node is to blame."""
        job_nodes, job_view = self._job.job_nodes(), self._job_view()
        if self._has_unseen_writer:
            return "a task has changed a dataset on a node that has no agent"
        if len(job_nodes) < self._expected and not job_view.is_whole:
            return "a node of the job has yet to come"
        if not job_view.is_whole or not all(map(self._job.is_reachable, job_view.writers)):
            return "a node of the job is out of touch"
        return None

    def hear_launcher(self, ended: Iterable[int], has_unseen_writer: bool) -> None:
        """Takes note of nodes that are gone with all their programs, and of a writer with no agent."""
        with self._lock:
            self._ended.update(ended)
            if has_unseen_writer:
                self._has_unseen_writer, self._trust.lease_until = True, 0

    def leave(self) -> bool:
        """Returns whether some node may not have heard of all that this one has changed."""
        self._trust.lease_until = 0
        for _, doubts in self._unseen_runs():
            self.announce(doubts)
        if not self._has_started:
            return any(self._trust.raised)
        return bool(self._trust.is_untold or self._behind(self._job_view()))

    def _unseen_runs(self) -> list[tuple[tuple[layout.UnseenRun, int], list[Doubt]]]:
        runs = self._trust.unseen_runs[: self._trust.unseen_run_count]
        return [
            (
                (run, pid),
                [(d.hash, Scope(d.scope)) for d in run.doubts[: min(run.count, DOUBTS_A_RUN)]],
            )
            for run in runs
            if (pid := run.pid) > 0
        ]
