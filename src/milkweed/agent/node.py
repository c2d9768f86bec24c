"""The agent's life: start-up in order, serving, lingering, and the end."""

import logging
import socket
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from milkweed.abi import pump
from milkweed.abi.control import BEAT_SECONDS, Kind
from milkweed.abi.layout import MAX_MESSAGE, Counter, Phase, Status
from milkweed.abi.session import SessionDirectory, now_ms
from milkweed.abi.tally import Outcome, Tally
from milkweed.abi.transfer_errors import TransferError
from milkweed.agent.cache import Cache, descriptors_allowed
from milkweed.agent.description import Describer
from milkweed.agent.indexing import Indexing
from milkweed.agent.joining import Joining
from milkweed.agent.warm import claim_units
from milkweed.agent.wrappers import Wrappers
from milkweed.base.threads import Workers, start_thread
from milkweed.coherence.changes import Changes
from milkweed.coherence.fences import Fences
from milkweed.coherence.lease import Lease, hold_lease_alone
from milkweed.coherence.promises import Promises
from milkweed.coherence.protocol import Happening, advance
from milkweed.coherence.ties import Ties
from milkweed.coherence.unfenced import Unfenced
from milkweed.coherence.writes import fence_if_noted
from milkweed.errors import UNCACHED, CannotCacheError
from milkweed.pool import Member, News, Server, Stage
from milkweed.pool.messages import (
    Answer,
    Describe,
    GetCatalog,
    Message,
    Ping,
    Promise,
    ScannedPart,
    ScanPart,
    TakeTallies,
)
from milkweed.sources import Surroundings
from milkweed.sources.combined import Sources
from milkweed.store import OpenTier, open_tiers, show_to_shims

if TYPE_CHECKING:
    from milkweed.agent.staging import Progress

START_BARRIER_SECONDS, TIDYING_SECONDS = 10.0, 2.0
log = logging.getLogger(__name__)


class Node:
    def __init__(
        self, session: SessionDirectory, shims: socket.socket, wrappers: socket.socket
    ) -> None:
        self._session, self._state, self._settings = session, session.state, session.settings
        self._tiers: list[OpenTier] = []
        self._joining: Joining | None = None
        self._fences: Fences | None = None
        self._promises: Promises | None = None
        self._cache: Cache | None = None
        self._staging: Progress | None = None
        self._tiers_opened, self._gathered, self._assembled, self._live = (
            threading.Event() for _ in range(4)
        )
        self._has_told_all = False  # of the changes made before the agent was up
        self._wrappers = Wrappers(wrappers, self._start_staging)
        self._warn = self._wrappers.warn
        self._describer = Describer(session)
        self._sources = Sources(self._settings.datasets, self._surroundings())
        self._ties = Ties(session.path / "ties")
        self._indexing = Indexing(session, self._settings, self._sources, self._ties, self._warn)
        # Requests that come before there is a cache wait for it.
        self._server = Server(
            shims,
            on_read=lambda *request: self._await_cache().executor.serve(*request),
            on_change=lambda notes: self._await_cache().changes.announce(notes),
            on_checkpoint=lambda path: self._await_cache().checkpoints.load(path),
            on_message=self._answer,
            warn=self._warn,
        )

    def _surroundings(self) -> Surroundings:
        def open_spool() -> tuple[int, int] | None:
            self._tiers_opened.wait()
            return next(filter(None, map(OpenTier.open_spool, self._tiers)), None)

        count_read = partial(pump.add_to_counter, self._state, Counter.BYTES_FROM_SOURCE)
        return Surroundings(self._settings.kept_catalogs, count_read, open_spool)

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
            if self._joining:
                self._joining.reach(Stage.LEAVING)
        finally:
            for event in (self._tiers_opened, self._gathered, self._assembled):
                event.set()

    def _start_up(self) -> None:
        was_live = self._state.phase == Phase.LIVE
        joining = self._join()
        cache = self._assemble(joining)
        if not was_live:
            cache.changes.announce(self._session.notes.read_bytes())
        self._has_told_all = True
        if self._fences and self._promises:
            self._promises.has_told_all = True
            self._fences.lift_early_fence()
        # Whole units first, so that a node with a few files of one does not take it from them.
        for stage, units in (
            (Stage.WHOLE_UNITS_CLAIMED, cache.whole_units + cache.spooled.units),
            (Stage.READY, cache.partial_units),
        ):
            claim_units(units, cache.placer)
            joining.reach(stage)
            joining.membership.await_stage(stage, 0 if was_live else START_BARRIER_SECONDS)
        if self._fences and self._promises:
            Lease(self._state, self._promises, self._fences, self._warn).start(was_live)
        else:
            hold_lease_alone(self._state)
        advance(self._state, Happening.POOL_READY)
        self._live.set()
        log.info("serving")
        cache.spooled.start_copying()
        if self._settings.immutable:  # the pool's directory may hang
            start_thread(
                lambda: cache.executor.fetch_all(self._indexing.code_last_used(cache.catalog))
            )
        self._wrappers.tell_ready()

    def _join(self) -> Joining:
        state, settings, indexing = self._state, self._settings, self._indexing
        if not settings.spans_nodes and not state.indexed:
            indexing.start_scan()
        self._tiers = open_tiers(settings, self._warn)
        show_to_shims(self._tiers, state)
        self._tiers_opened.set()
        most_waiting = max(min(descriptors_allowed() // 8, 1024), 4)
        self._joining = joining = Joining(
            self._session, settings, self._tiers, most_waiting, self._warn
        )
        if state.fence:
            kind = Fences if settings.pool_directory else Unfenced
            indexing.fences = self._fences = kind(state, settings, joining.membership, self._ties)
        if not state.indexed:
            joining.join()
            indexing.start_scan_if_first(joining.membership, joining.peers)
            joining.await_nodes()
        self._gathered.set()
        return joining

    def _assemble(self, joining: Joining) -> Cache:
        state, membership, peers = self._state, joining.membership, joining.peers
        was_indexed = state.indexed
        catalog = self._indexing.obtain(membership, peers)
        self._server.serve_from(catalog)
        if was_indexed:
            joining.join()
        advance(state, Happening.CATALOG_MAPPED)
        if self._fences:
            self._promises = Promises(state, membership, peers, self._ties, self._fences)
        changes = Changes(catalog, membership, peers, self._ties, self._fences)
        cache = Cache(
            self._settings, catalog, self._sources, self._tiers, joining, changes, self._warn
        )
        joining.start_placing(catalog.id)
        cache.placer.start()
        self._cache, self._server.on_read = cache, cache.executor.serve
        self._assembled.set()
        return cache

    # Serving

    def _await_cache(self) -> Cache:
        self._assembled.wait()
        if not self._cache:
            raise TransferError(Status.STRANGER)
        return self._cache

    def _answer(self, message: Message) -> Answer:
        if isinstance(message, Ping | GetCatalog) and pump.is_source_stalled():
            raise TransferError(Status.REFUSED)  # the others do better to count us as lost
        match message:
            case Ping():
                return None
            case News():
                return self._joining.gossip.answer(message) if self._joining else None
            case TakeTallies():
                return self._joining.tallies.take(message) if self._joining else None
            case ScanPart() if self._state.indexed:
                return None
            case ScanPart():
                self._state.asked_at = now_ms()
                result = self._sources.scan_part(message.order)
                return ScannedPart(result) if result and len(result) < MAX_MESSAGE - 64 else None
            case Describe():
                assert self._joining
                membership = self._joining.membership
                members = membership.reachable() if message.with_members else []
                return self._describer.describe(membership.me, self._tiers, members)
            case Promise():
                return self._promises.answer(message) if self._promises and self._cache else 0
        pump.add_to_counter(self._state, Counter.REQUESTS_FROM_PEERS, 1)
        if isinstance(message, GetCatalog):
            self._state.asked_at = now_ms()
            return self._indexing.relay.answer(message.offset)
        return self._await_cache().hear(message)

    def _beat(self) -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            self._wrappers.tell_all(Kind.BEAT)
            self._describer.sample()
            if (tree := self._indexing.tree) and (progress := tree.archive_bytes):
                self._wrappers.tell_one(Kind.INDEXING, done=progress[0], total=progress[1])
            elif tree:
                self._wrappers.tell_one(Kind.SCANNING, found=tree.found, described=tree.described)
            if self._cache:
                self._indexing.forget_if_changed(self._cache.catalog, waits=False)
            if self._staging:
                self._wrappers.tell_all(Kind.STAGING, **asdict(self._staging))

    def _start_staging(self) -> None:
        from milkweed.agent import staging

        def stage(progress: staging.Progress) -> None:
            self._live.wait()
            assert self._joining
            staging.stage(self._await_cache(), self._joining, progress)
            self._wrappers.tell_all(Kind.STAGING, **asdict(progress))

        if not self._staging:
            self._staging = staging.Progress()
            start_thread(stage, self._staging)

    # The end

    def _serve_until_done(self) -> None:
        """Returns when no command runs here, and no other node of the job seems to need this one."""
        wrappers = self._wrappers
        self._tiers_opened.wait(5)  # so that even the shortest command hears of a bad tier
        with wrappers.changed:
            while True:
                wrappers.changed.wait_for(lambda: not wrappers.working)
                while self._cache and not self._cache.access_times.is_finished():
                    wrappers.changed.wait(0.002)
                if self._settings.spans_nodes:
                    self._linger()
                if not wrappers.working:
                    break
                self._say_if_finished(False)
            self._state.closed = True
            wrappers.close()

    def _linger(self) -> None:
        """Ends early if another rank comes, or if the lingering one goes."""
        began = now_ms()
        while self._wrappers.lingering:
            self._say_if_finished(True)
            is_idle = now_ms() - max(began, self._state.asked_at) >= 1000 * self._settings.linger
            has_gathered = self._gathered.is_set() or (self._joining and self._joining.is_stranded)
            if is_idle or (has_gathered and self._has_job_finished()):
                return
            self._wrappers.changed.wait(0.02)

    def _say_if_finished(self, is_finished: bool) -> None:
        if self._joining and self._joining.membership.me.is_finished != is_finished:
            self._joining.membership.change(is_finished=is_finished)

    def _has_job_finished(self) -> bool:
        members = self._joining.membership.of_our_job() if self._joining else []
        return all(member.is_finished for member in members)

    def _leave(self) -> None:
        self._say_if_finished(True)
        if not self._has_job_finished() or not self._has_all_nodes_come():
            self._fence_if_changes_are_untold()
        advance(self._state, Happening.JOB_ENDED)
        self._settle_tallies()
        if self._joining:
            self._joining.reach(Stage.LEAVING)
            self._hand_over(self._joining)
            if not self._fences or self._fences.may_say_it_has_left():
                self._joining.reach(Stage.LEFT)
        self._tidy_up()
        log.info("done: %s", self._session.counters())
        self._wrappers.say_goodbye()
        self._session.leave()

    def _has_all_nodes_come(self) -> bool:
        return (self._joining.nodes_that_came() if self._joining else 1) >= self._settings.nodes

    def _settle_tallies(self) -> None:
        own = Tally.of(self._session)
        own.capacity = sum(tier.limit for tier in self._tiers)
        own.shortage = self._cache.placer.shortage() if self._cache else 0
        own.has_trouble = self._wrappers.has_trouble
        outcome = self._joining.tallies.settle(own) if self._joining else Outcome([own])
        if (
            self._joining
            and outcome.tallies
            and self._gathered.is_set()
            and self._wrappers.lingering
        ):
            self._joining.warn_of_missing_nodes()
        with suppress(OSError):
            outcome.keep_in(self._session)

    def _hand_over(self, joining: Joining) -> None:
        """For at most --linger, however much the other jobs ask."""
        if not self._cache or not self._live.is_set() or not self._has_job_finished():
            return
        membership, cache, linger = joining.membership, self._cache, self._settings.linger

        def is_starting(other: Member) -> bool:
            is_heir = other.is_working and other.data == membership.me.data
            return is_heir and other.stage < Stage.READY

        def hand_over() -> None:
            membership.wait_for(
                lambda: not any(map(is_starting, membership.reachable())), linger / 2
            )
            cache.hand_over()

        if any(member.is_working for member in membership.reachable()):
            deadline = time.monotonic() + linger
            with suppress(RuntimeError):
                handing = Workers(1).submit(hand_over)
                while self._wrappers.lingering and time.monotonic() < deadline:
                    with suppress(TimeoutError):
                        return handing.result(0.02)

    def _tidy_up(self) -> None:
        def tidy(joining: Joining) -> None:
            if self._fences:
                self._fences.tidy(is_last=not joining.membership.reachable())
            joining.tidy()

        if self._cache:
            self._cache.checkpoints.delete_all()
            self._cache.copies.finish()
            self._indexing.remember_code(self._cache.catalog)
            self._indexing.forget_if_changed(self._cache.catalog)
        for tier in self._tiers:
            tier.remove_if_empty()
        with suppress(TimeoutError, RuntimeError):  # the pool's directory may hang
            if self._joining and self._settings.pool:
                Workers(1).submit(tidy, self._joining).result(TIDYING_SECONDS)

    def _fence_if_changes_are_untold(self) -> None:
        if not self._has_told_all and not self._indexing.fails_everywhere:
            fence_if_noted(self._session, self._settings)
