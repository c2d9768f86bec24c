"""One node of a job: all its parts, built once and whole; their start, and the routing between them."""

import ctypes
import logging
import socket
import threading
import time
from collections.abc import Callable
from functools import partial

from milkweed.abi import layout, pump
from milkweed.abi.layout import Counter, Mark, Need, Op, Phase, Request, Scope, Status
from milkweed.abi.session import SessionDirectory, now_ms
from milkweed.abi.transfer_errors import TransferError
from milkweed.agent.cache import Cache, descriptors_allowed
from milkweed.agent.description import Describer
from milkweed.agent.joining import Joining
from milkweed.agent.listings import Intake, Keeping, Publisher, Surveyor, Wants
from milkweed.base.threads import start_thread
from milkweed.catalog import Catalog, LocalView
from milkweed.coherence import Coherence, Sweep, Writers
from milkweed.errors import CannotCacheError, Warn
from milkweed.pool import Job, Milestone, News, Served, Server, require_encryption
from milkweed.pool.messages import (
    Answer,
    CoherenceWord,
    Describe,
    GetSnapshot,
    Message,
    Observed,
    Ping,
    ScannedPart,
    ScanPart,
    Spread,
    TakeStats,
    Want,
)
from milkweed.sources import Surroundings
from milkweed.sources.combined import Sources
from milkweed.store import OpenTier, open_tiers

# Nodes that start together wait this long for each other to join placement.
START_BARRIER_SECONDS = 10.0
STEP_SECONDS, FIRST_STEP_SECONDS = 0.5, 0.002  # the first steps come quickly, for the first lease
NO_LEASE_SECONDS = 15.0  # The user is told after this long without a lease.
LEAST_DESCRIPTORS = 32  # with fewer, listings fail and every open waits for one
CATALOG_ROOM = 256 << 20  # with much less free in /dev/shm, the catalog lies on a disk
WAS_JUDGED = Mark.SETTLED | Mark.OUTDATED | Mark.DISPLACED
log = logging.getLogger(__name__)


class Node:
    def __init__(self, session: SessionDirectory, shims: socket.socket, warn: Warn) -> None:
        settings, state = session.settings, session.state
        if (allowed := descriptors_allowed()) < LEAST_DESCRIPTORS:
            raise CannotCacheError(
                f"a process may open only {allowed} files here (ulimit -Hn), "
                f"and milkweed needs {LEAST_DESCRIPTORS}"
            )
        self._state, self._session_file, self._warn = state, session.path / "session", warn
        self._status = session.status
        self._is_restart, self._may_serve = bool(state.catalog.reach), threading.Event()
        self.tiers = tiers = open_tiers(settings, warn)
        path = session.path / "catalog"
        self.catalog = catalog = Catalog(
            path if self._is_restart else session.fresh_file(path.name, CATALOG_ROOM), state
        )
        self._sources = sources = Sources(
            settings.datasets, _surroundings(session, tiers), settings.shared_mounts
        )
        pump.count_own_calls_in(state)
        most_waiting = max(min(descriptors_allowed() // 8, 1024), 4)
        self.joining = Joining(session, settings, tiers, most_waiting, warn)
        self.membership = membership = self.joining.membership
        peers = self.joining.peers
        self._job = job = Job(membership, peers)
        self.cache = cache = Cache(settings, catalog, sources, tiers, membership, peers, warn)
        writers = Writers(session.path, state.trust)
        self.coherence = Coherence(catalog, job, writers, settings.nodes, now_ms, time.sleep)
        self._sweep = Sweep(catalog, lambda path: sources.of(path).identify(path))
        local_view = LocalView(catalog, partial(_protect_traffic, settings.protected_devices))
        self.intake = intake = Intake(catalog, local_view, cache, self.coherence, job, warn)
        self.keeping = Keeping(settings, sources, catalog, intake, warn)
        self._publisher = publisher = Publisher(sources, job, membership, peers, intake, warn)
        self.surveyor = Surveyor(session, sources, publisher, intake, self.keeping, warn)
        self._wants = Wants(
            settings, catalog, sources, job, membership, intake, self.surveyor, warn
        )
        self.describer = Describer(session)
        self._server = Server(
            shims,
            catalog,
            on_read=self._read,
            on_call=self._call,
            on_message=self._answer,
            warn=warn,
        )

    # Starting

    def meet(self) -> None:
        """Returns when the nodes that start together are there."""
        if self._is_restart:
            self.intake.recover()
        self.joining.join()
        if self._is_restart:
            return
        if self._job.leader() == self._job.me:
            self.surveyor.list_ahead(is_first=self._status.job == self._job.me)
        self.joining.await_nodes()

    def start(self) -> None:
        """Returns once programs can be served. Raises CannotCacheError."""
        joining, job = self.joining, self._job
        joining.start_placing()
        self.cache.start(self._session_file)
        if not self._is_restart:
            self.membership.await_milestone(Milestone.PLACING, START_BARRIER_SECONDS)
            if older_nodes := self._nodes_with_catalogs():
                self._wants.ask_leader()  # No later survey then leaves this node out.
                self.intake.catch_up(older_nodes)
        self.intake.open()
        self.coherence.start(self._is_restart)
        self._may_serve.set()
        joining.reach(Milestone.READY)
        self._publisher.is_ready.set()
        start_thread(self._keep_lease)
        start_thread(self._keep_listings)
        if job.leader() == job.me:
            self.surveyor.list_ahead(is_first=False)
        # Virtual files have no source to be checked at.
        self.intake.wait_for(lambda: self.intake.failure or self.intake.has_virtual_listings, None)
        if self.intake.failure:
            raise CannotCacheError(self.intake.failure)
        self.cache.start_copying_spools()
        pump.enter_phase(self._state, Phase.LIVE)
        log.info("serving")

    def _nodes_with_catalogs(self) -> list[int]:
        """Returns the nodes that may have a catalog to copy, this one's parent in a tree first."""
        me, job = self.membership.me, self._job
        job_nodes = [
            m for m in job.job_nodes() if m.paths == me.paths and job.is_reachable(m.node_id)
        ]
        place = next((at for at, member in enumerate(job_nodes) if member.node_id == me.node_id), 0)
        able = [
            member.node_id
            for member in job_nodes
            if member.milestone >= Milestone.READY and member.node_id != me.node_id
        ]
        return sorted(able, key=lambda node: node != job_nodes[(place - 1) // 2].node_id)

    def _keep_lease(self) -> None:
        pause, leased_at = FIRST_STEP_SECONDS, time.monotonic()
        while self._status.phase <= Phase.LIVE:
            _carefully(self.coherence.step)
            if self.coherence.has_lease:
                pause, leased_at = STEP_SECONDS, time.monotonic()
            elif time.monotonic() - leased_at > NO_LEASE_SECONDS and (
                why := self.coherence.why_no_lease()
            ):
                self._warn(f"{why}, so each open asks the source whether its file has changed")
            time.sleep(pause)
            pause = min(1.3 * pause, STEP_SECONDS)

    def _keep_listings(self) -> None:
        while self._status.phase <= Phase.LIVE:
            seconds = STEP_SECONDS * (1 + len(self.catalog.entries) // 1_000_000)
            time.sleep(seconds)
            _carefully(partial(self._look_after_listings, seconds))

    def _look_after_listings(self, seconds: float) -> None:
        if not self._status.is_listed:
            self._wants.remind_leader()
        nodes = max(sum(member.is_working for member in self._job.job_nodes()), 1)
        if self.coherence.has_lease:
            self._wants.renew_what_has_paid(nodes)
        if not self.catalog.setup.is_immutable:
            self.coherence.announce(self._sweep.step(seconds, nodes))

    # Routing

    def _read(self, request: Request, silent_peer: int | None) -> Served:
        self._may_serve.wait()
        if request.op == Op.FETCH:  # The asker may have had a survey's outcome before this node.
            entry = self.catalog.entry_of(request.piece)
            if not self.intake.await_outcome(entry) and not self.catalog.marks[entry] & WAS_JUDGED:
                return Served(Status.STRANGER)
        return self.cache.requests.serve(request, silent_peer)

    def _call(self, op: int, content: bytes) -> int:
        self._may_serve.wait()
        match op:
            case Op.DOUBT:
                doubts = (
                    layout.Doubt * (len(content) // ctypes.sizeof(layout.Doubt))
                ).from_buffer_copy(content)
                self.coherence.announce([(doubt.hash, Scope(doubt.scope)) for doubt in doubts])
            case Op.OBSERVE:
                observation = layout.Observation.from_buffer_copy(content)
                self.coherence.see((observation.hash, observation.directory, observation.ctime))
            case Op.LIST:
                return self._wants.await_listing(content[1:], Need(content[0]))
            case Op.LEARN:
                version = layout.Version.from_buffer_copy(content)
                return self._wants.learn(content[ctypes.sizeof(version) :], version)
        return Status.OK

    def _answer(self, message: Message) -> Answer:
        if isinstance(message, Ping | Want) and pump.is_source_stalled():
            raise TransferError(Status.REFUSED)  # the others do better to count us as lost
        match message:
            case Ping():
                return None
            case News():
                return self.joining.gossip.answer(message)
            case TakeStats():
                return self.joining.stats_collector.take(message)
            case Describe():
                membership = self.membership
                members = membership.reachable() if message.with_members else []
                return self.describer.describe(membership.me, self.tiers, members)
            case Spread(word):
                hears = self.coherence if isinstance(word, CoherenceWord) else self.intake
                return self._job.relay(message, hears.hear)
            case Observed(observation):
                self.coherence.see(observation, asks_leader=False)
                return True
            case ScanPart(order):
                self._status.asked_at = now_ms()
                result = self._sources.scan_part(order)
                return (
                    ScannedPart(result)
                    if result and len(result) < layout.MAX_MESSAGE - 64
                    else None
                )
        pump.add_to_counter(self._state, Counter.REQUESTS_FROM_PEERS, 1)
        if isinstance(message, Want):
            self.membership.merge([message.asker])
            return self.surveyor.take(message)
        if isinstance(message, GetSnapshot):
            self._status.asked_at = now_ms()
            return self.intake.give_snapshot(message)
        return self.cache.hear(message)


def _surroundings(session: SessionDirectory, tiers: list[OpenTier]) -> Surroundings:
    count_read = partial(pump.add_to_counter, session.state, Counter.BYTES_FROM_SOURCE)

    def open_spool() -> tuple[int, int] | None:
        return next(filter(None, map(OpenTier.open_spool, tiers)), None)

    return Surroundings(session.settings.kept_catalogs, count_read, open_spool)


def _protect_traffic(protected: frozenset[int], device: int) -> None:
    """Turns encryption on if a dataset's link has led to an encrypted mount."""
    if device in protected:
        require_encryption()


def _carefully(work: Callable[[], None]) -> None:
    """Logs a failure, so that it does not end the steps to come."""
    try:
        work()
    except (OSError, RuntimeError) as error:
        log.warning("a step has failed: %r", error)
    except Exception:
        log.exception("a step has failed")
