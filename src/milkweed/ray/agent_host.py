"""The process that holds one Ray node's agent, as `milkweed run` does, and obeys the driver.

It is no actor, since Ray never counts a node with an actor as idle, and so never scales it down.
A node that cannot cache has a agent host too, which reports if its tasks change a dataset.
"""

import dataclasses
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from milkweed.abi import control
from milkweed.abi.control import Event
from milkweed.abi.session import job_meeting_name
from milkweed.abi.settings import Settings
from milkweed.base.console import STDERR, say
from milkweed.base.files import make_private
from milkweed.base.threads import start_thread
from milkweed.errors import UNCACHED, CannotCacheError, MilkweedError, UsageError
from milkweed.pool import Keys
from milkweed.ray.directory import RelayedDirectory
from milkweed.ray.link import FOR_THE_JOB, Link, Orders, Report
from milkweed.ray.markers import Marker, Markers
from milkweed.run.job import finish, refresh_stats
from milkweed.run.summary import summary
from milkweed.run.supervisor import Supervisor


class HostArguments(NamedTuple):
    """What this process is started with. Its stderr must be a file, for the driver to get."""

    listener: int
    keys: Keys
    session: Path  # where the workers look for it
    settings: Settings | None  # None if the node is left out


class AgentHost:
    def __init__(self, arguments: HostArguments) -> None:
        self._arguments, self._markers = arguments, Markers(arguments.session)
        self._orders = Orders()
        self._ordered = threading.Condition()
        self._running: tuple[Supervisor, RelayedDirectory] | None = None
        self._failure: Exception | None = None
        self._has_started = self._is_ready = self._has_ended = False
        self._printed = 0

    def live(self) -> None:
        self._markers.sweep_old_blocks()
        try:
            link = Link.accept(socket.socket(fileno=self._arguments.listener), self._arguments.keys)
        except OSError:
            return self._markers.leave(Marker.OVER)
        start_thread(self._keep)
        # In this thread, so that a start or an end that takes long does not look like a lost node.
        with suppress(OSError):
            while True:
                link.send(report := self._obey(link.receive(Orders)))
                if report.has_ended:
                    return None
        with self._ordered:
            self._orders = Orders(succeeded=False)
            self._ordered.notify_all()
            self._ordered.wait_for(lambda: self._has_ended)
        return None

    # The agent

    def _keep(self) -> None:
        try:
            with ExitStack() as stack:
                with self._ordered:
                    self._ordered.wait_for(lambda: self._orders.nodes or self._is_to_end())
                if self._arguments.settings and not self._is_to_end():
                    self._try_to_start(self._arguments.settings, stack)
                if not self._running:
                    self._markers.leave(Marker.NONE)
                with self._ordered:
                    self._has_started = True
                    self._ordered.wait_for(self._is_to_end)
                self._markers.leave(Marker.OVER)
                if self._running:
                    _finish(self._running[0], bool(self._orders.succeeded))
        finally:
            with self._ordered:
                self._has_ended = True
                self._ordered.notify_all()

    def _is_to_end(self) -> bool:
        return self._orders.succeeded is not None

    def _try_to_start(self, settings: Settings, stack: ExitStack) -> None:
        try:
            self._start(settings, stack)
        except (MilkweedError, OSError) as error:
            self._failure = error
            say(f"{error}; {UNCACHED}")
            stack.close()

    def _start(self, settings: Settings, stack: ExitStack) -> None:
        pool = tempfile.TemporaryDirectory(prefix="milkweed-pool-", ignore_cleanup_errors=True)
        settings = dataclasses.replace(
            settings, pool=Path(stack.enter_context(pool)), nodes=self._orders.nodes
        )
        _meeting_directory(settings).add_contacts(self._orders.contacts)
        supervisor = Supervisor(settings, settings.job)
        supervisor.listeners.append(self._note)
        refresh_stats(supervisor)
        stack.enter_context(supervisor)
        if supervisor.session.path != self._arguments.session:
            raise CannotCacheError(f"cannot make {self._arguments.session}, where the tasks look")
        # Ray nodes on one host have one session, whose settings are the first one's.
        self._running = supervisor, _meeting_directory(supervisor.session.settings)

    def _note(self, event: Event) -> None:
        self._is_ready |= isinstance(event, control.Ready)

    # The driver

    def _obey(self, orders: Orders) -> Report:
        with self._ordered:
            self._orders = orders
            self._ordered.notify_all()
            has_started, has_ended = self._has_started, self._has_ended
        node_id, contact, is_settled = 0, None, has_started
        trouble = str(self._failure) if self._failure else None
        if self._running:
            supervisor, directory = self._running
            node_id, trouble = supervisor.node_id, supervisor.trouble
            is_settled = self._is_ready or bool(trouble) or supervisor.has_ended()
            if not self._is_to_end():
                self._pass_on(supervisor, orders)
                directory.add_contacts(orders.contacts)
                contact = directory.own_contact(node_id)
        return Report(
            node_id=node_id,
            has_unseen_writer=self._markers.has(Marker.CHANGED),
            contact=contact,
            lines=self._new_lines(),
            has_started=has_started,
            is_settled=is_settled,
            has_ended=has_ended,
            trouble=trouble,
            is_mistake=isinstance(self._failure, UsageError),
        )

    def _pass_on(self, supervisor: Supervisor, orders: Orders) -> None:
        """Tells the agent of ended nodes. It is repeated, since the agent may have been restarted."""
        if orders.ended or orders.has_unseen_writer:
            supervisor.send(control.ClusterNews(sorted(orders.ended), orders.has_unseen_writer))

    def _new_lines(self) -> list[str]:
        text = os.pread(STDERR, 1 << 16, self._printed)
        text = text[: text.rfind(b"\n") + 1]
        self._printed += len(text)
        lines = text.decode(errors="replace").splitlines()
        return [line.removeprefix("milkweed: ") for line in lines]


def _meeting_directory(settings: Settings) -> RelayedDirectory:
    assert isinstance(settings.pool, Path)
    return RelayedDirectory(make_private(settings.pool, job_meeting_name(settings)))


def _finish(supervisor: Supervisor, succeeded: bool) -> None:
    outcome = finish(supervisor, succeeded)
    if succeeded and not supervisor.settings.quiet:
        for line in summary(outcome, expects_reads=False):
            say(FOR_THE_JOB + line)


def main() -> None:
    arguments = pickle.load(sys.stdin.buffer)
    if os.fork():  # Ray kills a worker's children when the worker ends
        os._exit(0)
    # When a node shuts down, the driver must hear that from Ray, not take it for a lost agent host.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    AgentHost(HostArguments(*arguments)).live()
