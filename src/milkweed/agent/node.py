"""The agent's life: start-up in order, serving, lingering, and the end."""

import logging
import socket
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

from msgspec.structs import replace

from milkweed.abi import pump
from milkweed.abi.control import BEAT_SECONDS, Kind
from milkweed.abi.layout import Counter, Fencing, Phase, Status
from milkweed.abi.session import SessionDirectory
from milkweed.abi.transfer_errors import TransferError
from milkweed.agent.cache import Cache, descriptors_allowed
from milkweed.agent.indexing import Indexing
from milkweed.agent.membership import Membership
from milkweed.agent.warm import claim_units
from milkweed.agent.wrappers import Wrappers
from milkweed.base.threads import Workers, start_thread
from milkweed.coherence.changes import Changes
from milkweed.coherence.lease import Lease
from milkweed.coherence.promises import Promises
from milkweed.coherence.protocol import Happening, advance
from milkweed.coherence.writes import fence_if_noted
from milkweed.errors import UNCACHED, CannotCacheError
from milkweed.pool import Barrier, Server
from milkweed.pool.messages import (
    AboutCatalog,
    Answer,
    GetCatalog,
    Join,
    Message,
    Milestone,
    Ping,
    Promise,
    Reach,
    Roster,
    TooLate,
)
from milkweed.sources.combined import Sources
from milkweed.store import OpenTier, open_tiers

if TYPE_CHECKING:
    from milkweed.agent.staging import Progress

START_BARRIER_SECONDS, TIDYING_SECONDS = 120.0, 2.0
log = logging.getLogger(__name__)


class Node:
    def __init__(
        self, session: SessionDirectory, shims: socket.socket, wrappers: socket.socket
    ) -> None:
        self._session, self._state, self._settings = session, session.state, session.settings
        self._cache: Cache | None = None
        self._tiers_opened, self._met, self._assembled, self._live = (
            threading.Event() for _ in range(4)
        )
        self._barrier = Barrier()
        self._staging: Progress | None = None
        self._promises: Promises | None = None
        self._tiers: list[OpenTier] = []
        self._awaiting_the_others = self._all_finished = False
        self._wrappers = Wrappers(wrappers, self._start_staging)
        self._warn = self._wrappers.warn
        self._sources = Sources(self._settings.datasets)
        self._indexing = Indexing(session, self._settings, self._sources, self._warn)
        most_waiting = max(min(descriptors_allowed() // 8, 1024), 4)
        self._membership = Membership(session, self._settings, most_waiting, self._warn)
        # Requests that come before there is a cache wait for it.
        self._server = Server(
            shims,
            on_read=lambda *request: self._await_cache().executor.serve(*request),
            on_change=lambda notes: self._await_cache().changes.announce(notes),
            on_message=self._answer,
            warn=self._warn,
        )

    def live(self) -> None:
        start_thread(self._beat)
        start_thread(self._start_up_or_give_up)
        self._serve_until_done()
        self._leave()

    # Start-up

    def _start_up_or_give_up(self) -> None:
        try:
            self._start_up()
        except Exception as error:
            if not isinstance(error, CannotCacheError | OSError):
                log.exception("failed to start")
            everywhere = self._indexing.fails_everywhere
            advance(self._state, Happening.NO_CATALOG if everywhere else Happening.AGENT_FAILED)
            self._fence_if_changes_are_untold()
            self._warn(str(error), fallback=UNCACHED)
            self._indexing.relay.give_up()
            for milestone in (Milestone.WHOLE_UNITS_CLAIMED, Milestone.READY, Milestone.PLACED):
                self._barrier.set(milestone, 1)
        finally:
            for event in (self._tiers_opened, self._met, self._assembled):
                event.set()

    def _start_up(self) -> None:
        state, membership = self._state, self._membership
        was_live = state.phase == Phase.LIVE
        if self._settings.nodes == 1 and state.phase == Phase.STARTING:
            self._indexing.start_scan()
        self._tiers = open_tiers(self._settings, self._warn)
        self._tiers_opened.set()
        peers = membership.establish(self._tiers, on_leading=self._indexing.start_scan)
        self._met.set()
        if state.phase == Phase.STARTING:
            membership.admit_peers()
        catalog = self._indexing.obtain(peers)
        if self._indexing.sees_other_files:
            self._warn(
                "the dataset's path leads to other files here than on the other nodes; caching alone"
            )
        self._server.serve_from(catalog)
        membership.admit_peers()
        advance(state, Happening.CATALOG_MAPPED)

        self._promises = promises = Promises(peers, state)
        lease = Lease(state, promises, membership.fences, self._warn)
        changes = Changes(state, catalog, peers, membership.fences)
        cache = Cache(
            self._settings, catalog, self._sources, self._tiers, peers, changes, self._warn
        )
        self._cache, self._server.on_read = cache, cache.executor.serve
        self._assembled.set()
        if was_live:
            cache.placer.ask_for_reminders()
        else:
            changes.announce(self._session.notes.read_bytes())
        promises.has_told_all = True
        if membership.fences:
            membership.fences.lift_early_fence()
        # Whole units first, so that a node with a few files of one does not take it from them.
        for milestone, units in (
            (Milestone.WHOLE_UNITS_CLAIMED, cache.whole_units),
            (Milestone.READY, cache.partial_units),
        ):
            claim_units(units, catalog, cache.placer, peers)
            self._barrier.wait(peers, milestone, 0 if was_live else START_BARRIER_SECONDS)
        if membership.must_not_cache:
            lease.end(membership.must_not_cache)
        else:
            lease.start()
        advance(state, Happening.POOL_READY)
        self._live.set()
        log.info("serving")
        self._wrappers.tell_ready()

    # Serving

    def _await_cache(self) -> Cache:
        self._assembled.wait()
        if not self._cache:
            raise TransferError(Status.STRANGER)
        return self._cache

    def _answer(self, message: Message) -> Answer:
        if isinstance(message, Ping | GetCatalog | Reach) and pump.is_source_stalled():
            raise TransferError(Status.REFUSED)  # the others do better to count us as lost
        if isinstance(message, Promise):
            return self._promises.answer(message) if self._promises else 0
        if isinstance(message, Reach):
            return self._barrier.answer(message.milestone)
        if isinstance(message, Join) and self._membership.meeting:
            return self._mind_latecomer(self._membership.meeting.welcome(message.member))
        if isinstance(message, GetCatalog | AboutCatalog):
            pump.add_to_counter(self._state, Counter.REQUESTS_FROM_PEERS, 1)
        if isinstance(message, GetCatalog):
            return self._indexing.relay.answer(message.offset)
        if isinstance(message, AboutCatalog):
            return self._await_cache().hear(message)
        return None

    def _mind_latecomer(self, answer: Roster | TooLate) -> Roster | TooLate:
        if isinstance(answer, Roster):
            return answer
        pump.enter_fencing(self._state, Fencing.SOME)  # it may write, and cannot tell anybody
        changes = self._cache and self._cache.changes
        return replace(answer, has_changed=bool(changes and changes.has_seen_a_change))

    def _beat(self) -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            self._wrappers.tell_all(Kind.BEAT)
            if tree := self._indexing.tree:
                self._wrappers.tell_one(Kind.SCANNING, found=tree.found, described=tree.described)
            if self._staging:
                self._wrappers.tell_all(Kind.STAGING, **asdict(self._staging))

    def _start_staging(self) -> None:
        from milkweed.agent import staging

        def stage(progress: staging.Progress) -> None:
            self._live.wait()
            staging.stage(self._await_cache(), self._barrier, progress)
            self._wrappers.tell_all(Kind.STAGING, **asdict(progress))

        if not self._staging:
            self._staging = staging.Progress()
            start_thread(stage, self._staging)

    # The end

    def _serve_until_done(self) -> None:
        """Returns when no command wrappers here, and no other node seems to need this one."""
        wrappers, alone = self._wrappers, self._settings.nodes == 1
        self._tiers_opened.wait(5)  # so that even the shortest command hears of a bad tier
        with wrappers.changed:
            while True:
                wrappers.changed.wait_for(lambda: not wrappers.working)
                if not alone:
                    self._linger()
                if not wrappers.working:
                    break
            self._state.closed = True
            wrappers.close()

    def _linger(self) -> None:
        """Ends early if another rank comes, or if the lingering one goes."""
        if self._wrappers.lingering and not self._awaiting_the_others:
            self._awaiting_the_others = True
            start_thread(self._await_the_others)
        requests, deadline = None, 0.0
        while self._wrappers.lingering and not self._all_finished:
            if requests != (requests := self._session.counter(Counter.REQUESTS_FROM_PEERS)):
                deadline = time.monotonic() + self._settings.linger
            if time.monotonic() >= deadline:
                return
            self._wrappers.changed.wait(0.1)

    def _await_the_others(self) -> None:
        self._met.wait()
        if peers := self._membership.peers:
            self._barrier.wait(peers, Milestone.FINISHED)
        with self._wrappers.changed:
            self._all_finished = True
            self._wrappers.changed.notify_all()

    def _leave(self) -> None:
        if not self._all_finished:
            self._fence_if_changes_are_untold()
        advance(self._state, Happening.JOB_ENDED)
        self._tidy_up()
        log.info("done: %s", self._session.counters())
        self._wrappers.say_goodbye()
        self._session.leave()

    def _tidy_up(self) -> None:
        for tier in self._tiers:
            tier.remove_if_empty()
        with suppress(TimeoutError, RuntimeError):  # the pool's directory may hang
            Workers(1).submit(self._membership.leave, self._all_finished).result(TIDYING_SECONDS)

    def _fence_if_changes_are_untold(self) -> None:
        has_told_all = self._promises and self._promises.has_told_all
        if not has_told_all and not self._indexing.fails_everywhere:
            fence_if_noted(self._session, self._settings)
