"""The agent's life: start-up in order, serving, lingering, and the end."""

import logging
import os
import socket
import threading
import time
from contextlib import suppress
from dataclasses import asdict

from milkweed import pump
from milkweed.agent import staging, warm
from milkweed.agent.cache import Cache, descriptors_allowed
from milkweed.agent.changes import parse_notes
from milkweed.agent.indexing import Indexing
from milkweed.agent.lease import Lease, fence_everyone
from milkweed.agent.membership import Membership
from milkweed.agent.requests import Requests
from milkweed.agent.runs import Runs
from milkweed.control import BEAT_SECONDS, Kind
from milkweed.errors import UNCACHED, CannotCacheError, TransferError
from milkweed.layout import Counter, Phase, Status
from milkweed.pool.barrier import Barrier
from milkweed.pool.messages import AboutCatalog, Answer, GetCatalog, Join, Message, Milestone, Reach
from milkweed.session import SessionDirectory, digest
from milkweed.sizes import format_size
from milkweed.store.shelf import Shelf
from milkweed.threads import start_thread

START_BARRIER_SECONDS = 120.0
log = logging.getLogger(__name__)


class Node:
    def __init__(
        self, session: SessionDirectory, shims: socket.socket, runs: socket.socket
    ) -> None:
        self._session, self._settings = session, session.settings
        self._cache: Cache | None = None
        self._shelved, self._met, self._assembled, self._live = (
            threading.Event() for _ in range(4)
        )
        self._barrier = Barrier()
        self._staging: staging.Progress | None = None
        self._notes_announced = self._awaiting_the_others = self._all_finished = False
        self._runs = Runs(runs, self._start_staging)
        self._warn = self._runs.warn
        self._indexing = Indexing(session, self._settings, self._warn)
        most_waiting = max(min(descriptors_allowed() // 8, 1024), 4)
        self._membership = Membership(session, self._settings, most_waiting, self._warn)
        self._requests = Requests(shims, self._await_cache, self._answer, self._warn)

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
            self._session.state.phase = Phase.OVER if self._indexing.hopeless else Phase.BROKEN
            self._fence_if_changes_are_untold()
            self._warn(str(error), fallback=UNCACHED)
            self._indexing.handout.give_up()
            for milestone in (Milestone.WHOLE_UNITS_CLAIMED, Milestone.READY, Milestone.PLACED):
                self._barrier.set(milestone, 1)
        finally:
            for event in (self._shelved, self._met, self._assembled):
                event.set()

    def _start_up(self) -> None:
        state, membership = self._session.state, self._membership
        was_live = state.phase == Phase.LIVE
        if self._settings.nodes == 1 and state.phase == Phase.STARTING:
            self._indexing.start_scan()
        shelves = self._open_shelves()
        self._shelved.set()
        peers = membership.establish(shelves, on_leading=self._indexing.start_scan)
        self._met.set()
        if state.phase == Phase.STARTING:
            membership.open_gate()
        catalog = self._indexing.obtain(peers)
        if self._indexing.sees_other_files:
            self._warn(
                "the dataset's path leads to other files here than on the other nodes; caching alone"
            )
        pump.serve_from(catalog.view)
        membership.open_gate()
        if state.phase == Phase.STARTING:
            state.phase = Phase.INDEXED

        self._cache = cache = Cache(
            self._settings, catalog, shelves, peers, membership.fences, self._warn
        )
        self._assembled.set()
        lease = Lease(self._session, membership.fences, self._warn)
        if was_live:
            cache.catch_up()
        else:
            cache.changes.announce((self._session.path / "notes").read_bytes())
        self._notes_announced = True
        # Whole units first, so that a node with a few files of one does not take it from them.
        for milestone, units in (
            (Milestone.WHOLE_UNITS_CLAIMED, cache.whole_units),
            (Milestone.READY, cache.partial_units),
        ):
            warm.claim(units, catalog, cache.placer, peers)
            self._barrier.wait(peers, milestone, 0 if was_live else START_BARRIER_SECONDS)
        lease.renew()
        start_thread(lease.keep)
        if state.phase == Phase.INDEXED:
            state.phase = Phase.LIVE
        self._live.set()
        log.info("serving")
        self._runs.tell_ready()

    def _open_shelves(self) -> list[Shelf]:
        settings, shelves = self._settings, []
        datasets = [dataset.url or os.path.realpath(dataset.path) for dataset in settings.datasets]
        key = digest(sorted(datasets), settings.include, settings.exclude)
        fallback = "going on without " + (
            "it" if len(settings.tiers) > 1 else "a disk on this node"
        )
        for tier in settings.tiers:
            try:
                shelves.append(shelf := Shelf(tier, key, datasets))
            except (OSError, CannotCacheError) as error:
                cause = error.strerror if isinstance(error, OSError) and error.strerror else error
                self._warn(f"cannot cache in {tier.path}: {cause}", fallback=fallback)
                continue
            if shelf.limit < 0.9 * tier.size:
                room = f"{format_size(shelf.limit)} of the {format_size(tier.size)} asked for"
                self._warn(f"{tier.path} has room for only {room}", tier.path)
        return shelves

    # Serving

    def _await_cache(self) -> Cache:
        self._assembled.wait()
        if not self._cache:
            raise TransferError(Status.STRANGER)
        return self._cache

    def _answer(self, message: Message) -> Answer:
        if isinstance(message, Reach):
            return self._barrier.answer(message.milestone)
        if isinstance(message, Join) and self._membership.meeting:
            return self._membership.meeting.welcome(message.member)
        if isinstance(message, GetCatalog | AboutCatalog):
            pump.add_to_counter(self._session.state, Counter.REQUESTS_FROM_PEERS, 1)
        if isinstance(message, GetCatalog):
            return self._indexing.handout.answer(message.offset)
        if isinstance(message, AboutCatalog):
            self._await_cache().hear(message)
        return None

    def _beat(self) -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            pump.reassure_askers()
            self._runs.tell_all(Kind.BEAT)
            if tree := self._indexing.tree:
                self._runs.tell_one(Kind.SCANNING, found=tree.found, described=tree.described)
            if self._staging:
                self._runs.tell_all(Kind.STAGING, **asdict(self._staging))

    def _start_staging(self) -> None:
        def stage(progress: staging.Progress) -> None:
            self._live.wait()
            staging.stage(self._await_cache(), self._barrier, progress)
            self._runs.tell_all(Kind.STAGING, **asdict(progress))

        if not self._staging:
            self._staging = staging.Progress()
            start_thread(stage, self._staging)

    # The end

    def _serve_until_done(self) -> None:
        """Returns when no command runs here, and no other node seems to need this one."""
        runs, alone = self._runs, self._settings.nodes == 1
        self._shelved.wait(5)  # so that even the shortest command hears of a bad tier
        with runs.changed:
            while True:
                runs.changed.wait_for(lambda: not runs.working)
                if not alone:
                    self._linger()
                if not runs.working:
                    break
            self._session.state.closed = True
            runs.close()

    def _linger(self) -> None:
        """Ends early if another rank comes, or if the lingering one goes."""
        if self._runs.lingering and not self._awaiting_the_others:
            self._awaiting_the_others = True
            start_thread(self._await_the_others)
        requests, deadline = None, 0.0
        while self._runs.lingering and not self._all_finished:
            if requests != (requests := self._session.counter(Counter.REQUESTS_FROM_PEERS)):
                deadline = time.monotonic() + self._settings.linger
            if time.monotonic() >= deadline:
                return
            self._runs.changed.wait(0.1)

    def _await_the_others(self) -> None:
        self._met.wait()
        if peers := self._membership.peers:
            self._barrier.wait(peers, Milestone.FINISHED)
        with self._runs.changed:
            self._all_finished = True
            self._runs.changed.notify_all()

    def _leave(self) -> None:
        if not self._all_finished:
            self._fence_if_changes_are_untold()
        self._session.state.lease_until, self._session.state.phase = 0, Phase.OVER
        self._membership.leave(self._all_finished)
        log.info("done: %s", self._session.counters())
        self._runs.say_goodbye()
        self._session.leave()

    def _fence_if_changes_are_untold(self) -> None:
        if self._notes_announced or self._indexing.hopeless:
            return
        with suppress(OSError):
            roots = [os.path.realpath(os.fsencode(d.path)) + b"/" for d in self._settings.datasets]
            notes = parse_notes((self._session.path / "notes").read_bytes())
            if any((note.path + b"/").startswith(tuple(roots)) for note in notes):
                fence_everyone(self._session)
