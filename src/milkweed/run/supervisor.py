"""Starts or joins the node's agent for one command, and restarts it if it dies or hangs."""

import fcntl
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Self

from milkweed.abi import control, pump
from milkweed.abi.control import BEAT_SECONDS, Channel, Event
from milkweed.abi.layout import Phase
from milkweed.abi.libraries import (
    ASAN_OPTION,
    library,
    preloadable,
    preloaded,
    preloads_for,
    record_mounts,
)
from milkweed.abi.session import SessionDirectory
from milkweed.abi.settings import Settings
from milkweed.base.console import say
from milkweed.base.signals import signals_blocked
from milkweed.errors import UNCACHED, CannotCacheError
from milkweed.run.agent_start import start_agent
from milkweed.run.auditing import auditing_variables
from milkweed.run.command import is_interrupted
from milkweed.run.outputs import open_log
from milkweed.run.progress import Progress
from milkweed.run.session_guard import SessionGuard
from milkweed.run.tier_door import TierDoor
from milkweed.sources import prepared

# These count the beats missed while we were running, so suspending a whole job harms nothing.
HUNG, HUNG_AT_THE_END, NEVER_STARTED = 20, 8, 240
RESTARTS_A_MINUTE = 5


class Supervisor:
    def __init__(self, settings: Settings, session_name: str | None = None) -> None:
        self.settings, self._session_name = settings, session_name
        self.trouble: str | None = None  # why the job runs uncached, wholly or in part
        self.was_last = True
        self.listeners: list[Callable[[Event], None]] = []
        self.holds_warnings = self.awaits_index = False
        self._failure, self._has_failed = "the agent has failed", threading.Event()
        self._agent: subprocess.Popen[bytes] | None = None
        self._agent_pid: int | None = None
        self._door: TierDoor | None = None
        self._succeeded: bool | None = None
        self._settled, self._ended = threading.Event(), threading.Event()
        self._progress = Progress("scanning the dataset", "files")
        self._index_progress = Progress("indexing the archives", "bytes")

    def __enter__(self) -> Self:
        """Starts or joins the agent. Raises CannotCacheError, or MilkweedError for a bad source."""
        library("pump")
        with ExitStack() as stack:
            datasets = stack.enter_context(prepared(self.settings.datasets))
            self.settings = replace(self.settings, datasets=datasets)
            self.awaits_index = any(dataset.is_archive for dataset in datasets)
            self._join()
            self._prepared_sources = stack.pop_all()
        return self

    def _join(self) -> None:
        while True:
            self.session = SessionDirectory.enter(self.settings, self._session_name)
            record_mounts(self.session.path)
            try:
                self._connect()
                if self._agent or self._is_welcomed():
                    break
            except OSError as error:
                self.session.leave()
                raise CannotCacheError(f"cannot start the agent: {error}") from None
            self.session.leave()
        if any(tier.is_temporary for tier in self.settings.tiers):
            self._door = TierDoor(self.session)
        with signals_blocked():
            self._guard = SessionGuard(self.session, self._lose_session)
            threading.Thread(target=self._supervise, daemon=True).start()

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._succeeded is None:
            self.finish(succeeded=False)
        self._channel.connection.close()
        self._guard.stop()
        self.session.leave()
        self._prepared_sources.close()

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        names = preloads_for(self.settings.has_virtual_datasets)
        ours = [preloadable(library(name), self.session.path) for name in names]
        our_names = [path.name for path in ours]
        others = [entry for entry in preloaded(base) if Path(entry).name not in our_names]
        # Last, so that a sanitizer or a tracer stays first and sees the program's own calls.
        preload = ":".join([*others, *map(str, ours)])
        asan = ":".join(filter(None, [ASAN_OPTION, base.get("ASAN_OPTIONS")]))
        return {
            "LD_PRELOAD": preload,
            "MILKWEED_SESSION": str(self.session.path),
            "ASAN_OPTIONS": asan,
            **(self._door.variables() if self._door else {}),
            **(auditing_variables(base, self.session.path) if self.settings.roots else {}),
        }

    def wait_until_ready(self) -> None:
        """Waits for the agent. Raises CannotCacheError if any of the job would run uncached."""
        self._settled.wait()
        if self.trouble:
            raise CannotCacheError(self.trouble)

    def wait_for_index(self) -> None:
        """Waits for the archives' index. Raises CannotCacheError if there will be none."""
        while self.session.status.phase < Phase.LIVE and not self._ended.wait(0.005):
            pass
        if self.session.status.phase != Phase.LIVE:
            self._has_failed.wait(1)  # for its reason
            raise CannotCacheError(self._failure)
        self.awaits_index = False

    def send(self, event: Event) -> None:
        self._channel.send(event)

    @property
    def node_id(self) -> int:
        return int(self.session.setup.node_id)

    def has_ended(self) -> bool:
        return self._ended.is_set()

    @property
    def is_finishing(self) -> bool:
        return self._succeeded is not None

    def finish(self, succeeded: bool) -> None:
        """Says that the command has ended, and lingers if it was the node's last."""
        self._succeeded = succeeded
        self.send(control.Done(succeeded))
        while not self._ended.wait(0.1):
            if self._succeeded and is_interrupted():
                self._succeeded = False
                self.send(control.Done(succeeded=False))
        if self._agent and self.was_last:
            with suppress(subprocess.TimeoutExpired):
                self._agent.wait(1)

    def _connect(self) -> None:
        with self.session.exclusively():
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(BEAT_SECONDS)
            self._channel, self._agent_pid = Channel(connection), None
            try:
                connection.connect(str(self.session.path / "wrappers"))
            except (FileNotFoundError, ConnectionRefusedError):
                if not self.session.status.closed:
                    self._start_agent(connection)

    def _start_agent(self, connection: socket.socket) -> None:
        """Starts the agent on sockets that we bind, so that nobody waits for its imports."""
        directory = self.session.path
        with ExitStack() as stack:
            descriptors = []
            for name in ("agent", "wrappers"):
                (directory / name).unlink(missing_ok=True)
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(str(directory / name))
                listener.listen(4096)
                descriptors.append(_above_the_streams(listener.fileno(), stack))
            connection.connect(str(directory / "wrappers"))
            if self.settings.log:
                try:
                    stack.callback(os.close, log := open_log(self.settings.log))
                    descriptors.append(_above_the_streams(log, stack))
                except OSError as error:
                    say(f"cannot write {self.settings.log}: {error.strerror}")
            self._agent = start_agent(directory, descriptors)

    def _is_welcomed(self) -> bool:
        """Returns False if the agent was just ending, so that a new session is due."""
        try:
            event = self._channel.receive()
        except TimeoutError:
            return True  # still starting, or hung: either way it is the supervisor's business
        except OSError:
            event = None
        if event is not None:
            self._handle(event)
        else:
            self._channel.connection.close()
        return event is not None

    def _supervise(self) -> None:
        restarts: list[float] = []
        try:
            while not self._follow_agent():
                if self._succeeded is not None or self.session.status.closed:
                    return
                cause = self._last_words()
                restarts = [t for t in restarts if time.monotonic() - t < 60] + [time.monotonic()]
                if len(restarts) > RESTARTS_A_MINUTE or self.session.status.phase >= Phase.BROKEN:
                    raise CannotCacheError(f"the agent keeps dying{cause}")
                self._channel.connection.close()
                self._guard.restore()
                self._connect()
                if self._agent and len(restarts) == 1:
                    say(f"the agent died{cause}; restarting it")
        except (CannotCacheError, OSError) as error:
            pump.enter_phase(self.session.state, Phase.BROKEN)
            self._handle(control.Problem(str(error), UNCACHED))
        finally:
            if self._door:
                self._door.shut()
            self._index_progress.close()
            self._progress.close()
            self._settled.set()
            self._ended.set()

    def _lose_session(self) -> None:
        # New processes can no longer tell anybody of their changes.
        self.session.trust.is_untold = True
        pump.enter_phase(self.session.state, Phase.BROKEN)
        self._handle(control.Problem(f"{self.session.path} was deleted", UNCACHED))

    def _follow_agent(self) -> bool:
        """Handles the agent's messages until it ends. Returns whether it said goodbye."""
        while True:
            try:
                event = self._await_event()
            except TimeoutError:
                self._kill_agent()
                return False
            if event is None:
                return False
            if self._door and isinstance(event, control.Ready | control.Beat):
                self._door.follow()
            self._handle(event)
            if isinstance(event, control.Goodbye):
                return True

    def _await_event(self) -> Event | None:
        """Returns the next message, or None at the end. Raises TimeoutError if the agent has hung."""
        missed = 0
        while missed < self._patience():
            with suppress(TimeoutError):
                return self._channel.receive()
            missed += 1
        raise TimeoutError

    def _patience(self) -> int:
        # An agent that is slow to start may yet lend its disk, unless the job has failed.
        if not self._agent_pid and self._succeeded is not False:
            return NEVER_STARTED
        return HUNG if self._succeeded is None else HUNG_AT_THE_END

    def _kill_agent(self) -> None:
        # It still holds our connection open, so the number is still its own.
        if pid := self._agent_pid or (self._agent and self._agent.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with suppress(TimeoutError):  # it may be stuck in the kernel
            while self._await_event() is not None:
                pass

    def _last_words(self) -> str:
        if self._agent:
            with suppress(subprocess.TimeoutExpired):
                self._agent.wait(1)  # its sockets close one by one
            self._agent = None
        with suppress(OSError, IndexError):
            return (
                f" ({(self.session.path / 'errors').read_text(errors='replace').splitlines()[-1]})"
            )
        return ""

    def _handle(self, event: Event) -> None:
        match event:
            case control.Welcome(pid):
                self._agent_pid = pid
            case control.Scanning(found, described) if not self.settings.quiet:
                self._index_progress.close()
                self._progress.show(described, found)
            case control.Indexing(done, total) if not self.settings.quiet:
                self._index_progress.show(done, total)
            case control.Problem(text, fallback) if fallback:
                if fallback == UNCACHED and self.session.status.phase > Phase.LIVE:
                    self._failure = text
                    self._has_failed.set()
                is_fatal = self._has_failed.is_set() and self.awaits_index
                if not self.holds_warnings and not is_fatal:
                    say(f"{text}; {fallback}")
                self.trouble = self.trouble or text
                self._settled.set()
            case control.Problem(text):
                say(text)
            case control.Ready():
                self._index_progress.close()
                self._progress.close()
                self._settled.set()
            case control.Goodbye(is_last):
                self.was_last = is_last
        for listener in self.listeners:
            listener(event)


def _above_the_streams(descriptor: int, stack: ExitStack) -> int:
    """Returns a duplicate above 2. Without a stdin, a socket may have the number of the agent's."""
    duplicate: int = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
    stack.callback(os.close, duplicate)
    return duplicate
