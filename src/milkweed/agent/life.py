"""The agent's life: it builds its node, serves while commands run, lingers for the others, and ends."""

import logging
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

from milkweed.abi import control, pump
from milkweed.abi.control import BEAT_SECONDS
from milkweed.abi.layout import LEASE_MS, Phase
from milkweed.abi.node_stats import NodeStats, Outcome
from milkweed.abi.session import SessionDirectory, now_ms
from milkweed.agent.busiest import busiest_directories
from milkweed.agent.node import Node
from milkweed.agent.wrappers import Wrappers
from milkweed.base.threads import Workers, start_thread
from milkweed.errors import UNCACHED, CannotCacheError
from milkweed.pool import Member, Milestone

if TYPE_CHECKING:
    from milkweed.agent.staging import Progress

# The agent lives at least until it is built, so that a short command hears of a bad tier.
BUILDING_SECONDS = 5.0
# At the end, we wait this long for a listing to keep, and for the pool's directory.
KEEPING_SECONDS, TIDYING_SECONDS = 10.0, 2.0
# We wait this long for a listing, so that a short command hears of a glob that matches nothing.
GLOB_SECONDS = 0.5
log = logging.getLogger(__name__)


class Life:
    def __init__(
        self, session: SessionDirectory, shims: socket.socket, wrappers: socket.socket
    ) -> None:
        self._session, self._status, self._settings = session, session.status, session.settings
        self._staging: Progress | None = None
        self._has_met, self._is_ready = threading.Event(), threading.Event()
        self._wrappers = Wrappers(wrappers, self._start_staging, self._hear_launcher)
        self._building: Future[Node] = Workers(1).submit(Node, session, shims, self._wrappers.warn)

    @property
    def _node(self) -> Node | None:
        """Returns None while a disk holds up the building, or if that has failed."""
        is_built = self._building.done() and not self._building.exception()
        return self._building.result() if is_built else None

    def live(self) -> None:
        self._status.serving_until = now_ms() + LEASE_MS
        start_thread(self._beat)
        start_thread(self._start_or_give_up)
        with suppress(TimeoutError):
            self._building.exception(BUILDING_SECONDS)
        self._serve_until_done()
        if node := self._node:
            self._leave(node)
        else:
            pump.enter_phase(self._session.state, Phase.OVER)
            self._keep_outcome(Outcome([self._own_stats()]))
        log.info("done: %s", self._session.counters())
        self._wrappers.say_goodbye()
        self._session.leave()

    def _start_or_give_up(self) -> None:
        try:
            node = self._building.result()
            node.meet()
            self._has_met.set()
            node.start()
            node.intake.wait_for(lambda: self._status.is_listed, None)
            node.joining.reach(Milestone.LISTED)
            self._is_ready.set()
            self._wrappers.tell_ready()
            node.cache.fetch_files(node.keeping.code_last_used(_cut_for(node)))
        except Exception as error:
            if not isinstance(error, CannotCacheError | OSError):
                log.exception("failed to start")
            if not self._is_ready.is_set():
                pump.enter_phase(self._session.state, Phase.BROKEN)
                self._wrappers.warn(str(error), fallback=UNCACHED)
                if self._node:
                    self._node.joining.reach(Milestone.LEAVING)
        finally:
            self._has_met.set()

    def _beat(self) -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            self._status.serving_until = now_ms() + LEASE_MS
            self._wrappers.tell_all(control.Beat())
            if node := self._node:
                self._tell_of_progress(node)
                node.describer.sample()
                node.keeping.watch()

    def _tell_of_progress(self, node: Node) -> None:
        if (tree := node.surveyor.tree) and (progress := tree.archive_bytes):
            self._wrappers.tell_one(control.Indexing(*progress))
        elif tree:
            self._wrappers.tell_one(control.Scanning(tree.found, tree.described))
        if self._staging:
            self._wrappers.tell_all(control.Staging(**asdict(self._staging)))

    def _start_staging(self) -> None:
        from milkweed.agent import staging

        def stage(progress: staging.Progress) -> None:
            self._is_ready.wait()
            node = self._building.result()
            node.intake.await_settling()
            staging.stage(node.cache, node.joining, progress)
            self._wrappers.tell_all(control.Staging(**asdict(progress)))

        if not self._staging:
            self._staging = staging.Progress()
            start_thread(stage, self._staging)

    def _hear_launcher(self, ended: list[int], has_unseen_writer: bool) -> None:
        if node := self._node:
            node.coherence.hear_launcher(ended, has_unseen_writer)

    # The end

    def _serve_until_done(self) -> None:
        """Returns when no command runs here, and no other node of the job seems to need this one."""
        wrappers = self._wrappers
        with wrappers.changed:
            while True:
                wrappers.changed.wait_for(lambda: not wrappers.working)
                while self._node and not self._node.cache.has_refreshed_access_times():
                    wrappers.changed.wait(0.002)
                if self._settings.spans_nodes:
                    self._linger()
                if not wrappers.working:
                    break
                self._say_if_finished(False)
            self._status.closed = True
            wrappers.close()

    def _linger(self) -> None:
        """Serves the job's other nodes, until another rank comes or the last one goes."""
        began = now_ms()
        while self._wrappers.lingering:
            self._say_if_finished(True)
            is_idle = now_ms() - max(began, self._status.asked_at) >= 1000 * self._settings.linger
            if is_idle or (self._has_met.is_set() and self._has_job_finished()):
                return
            self._wrappers.changed.wait(0.02)

    def _say_if_finished(self, is_finished: bool) -> None:
        if (node := self._node) and node.membership.me.is_finished != is_finished:
            node.membership.change(is_finished=is_finished)

    def _has_job_finished(self) -> bool:
        members = self._node.membership.of_our_job() if self._node else []
        return all(member.is_finished for member in members)

    def _leave(self, node: Node) -> None:
        joining = node.joining
        self._say_if_finished(True)
        if node.surveyor.tree and self._wrappers.lingering:
            has_globs = self._settings.include or self._settings.exclude
            seconds = KEEPING_SECONDS if node.keeping.datasets else GLOB_SECONDS if has_globs else 0
            node.intake.wait_for(lambda: self._status.is_listed, seconds)
        left_untold = node.coherence.leave()
        has_broken_off = self._status.phase == Phase.BROKEN
        pump.enter_phase(self._session.state, Phase.OVER)
        node.keeping.finish(_cut_for(node))
        self._settle_stats(node, has_broken_off)
        joining.reach(Milestone.LEAVING)
        self._hand_over(node)
        node.membership.change(left_untold=left_untold)
        joining.reach(Milestone.LEFT)
        node.cache.finish()
        for tier in node.tiers:
            tier.remove_if_empty()
        with suppress(TimeoutError, RuntimeError):  # the pool's directory may hang
            if self._settings.pool:
                Workers(1).submit(joining.tidy).result(TIDYING_SECONDS)

    def _own_stats(self) -> NodeStats:
        own = NodeStats.of(self._session)
        own.has_trouble = self._wrappers.has_trouble
        return own

    def _settle_stats(self, node: Node, has_broken_off: bool) -> None:
        own = self._own_stats()
        own.has_broken_off, own.kept_ended_by = has_broken_off, node.keeping.ended_by
        own.directories = busiest_directories(node.catalog)
        own.capacity = sum(tier.limit for tier in node.tiers)
        own.shortage = node.cache.shortage()
        outcome = node.joining.settle_stats(own)
        if outcome.all_stats and self._has_met.is_set() and self._wrappers.lingering:
            node.joining.warn_of_missing_nodes()
        self._keep_outcome(outcome)

    def _keep_outcome(self, outcome: Outcome) -> None:
        with suppress(OSError):
            outcome.keep_in(self._session)

    def _hand_over(self, node: Node) -> None:
        """Gives other jobs what only this node has. It takes at most --linger, whatever they ask."""
        membership, linger = node.membership, self._settings.linger
        if not len(node.catalog.units) or not self._has_job_finished():
            return

        def is_starting(other: Member) -> bool:
            is_successor = other.is_working and other.data == membership.me.data
            return is_successor and other.milestone < Milestone.LISTED

        def hand_over() -> None:
            membership.wait_for(
                lambda: not any(map(is_starting, membership.reachable())), linger / 2
            )
            node.cache.hand_over()

        if any(member.is_working for member in membership.reachable()):
            deadline = time.monotonic() + linger
            with suppress(RuntimeError):
                handing = Workers(1).submit(hand_over)
                while self._wrappers.lingering and time.monotonic() < deadline:
                    with suppress(TimeoutError):
                        return handing.result(0.02)


def _cut_for(node: Node) -> int:
    return node.membership.me.cut_for
