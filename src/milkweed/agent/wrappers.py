"""The agent's connections to the `run` processes of its node, which keep it alive."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress

from milkweed.abi import control
from milkweed.abi.control import Channel
from milkweed.base.threads import start_thread

log = logging.getLogger(__name__)


class Wrappers:
    def __init__(
        self,
        listener: socket.socket,
        on_stage: Callable[[], None],
        on_cluster: Callable[[list[int], bool], None],
    ) -> None:
        self._listener, self._on_stage, self._on_cluster = listener, on_stage, on_cluster
        self.changed = threading.Condition()
        self.working: list[Channel] = []
        self.lingering: Channel | None = None  # the last to finish, if its command succeeded
        self._leaving: Channel | None = None
        self._subjects: set[Hashable] = set()
        self._ready = self._closed = self.has_trouble = False
        self._admit(listener.accept()[0])  # whoever starts an agent has connected already
        start_thread(self._accept)

    def _accept(self) -> None:
        while True:
            try:
                self._admit(self._listener.accept()[0])
            except OSError:
                time.sleep(0.05)

    def _admit(self, connection: socket.socket) -> None:
        channel = Channel(connection)
        with self.changed:
            if self._closed:
                connection.close()
                return
            self.working.append(channel)
            channel.send(control.Welcome(os.getpid()))
            if self._ready:
                channel.send(control.Ready())
            if self._leaving:
                self._leaving.send(control.Goodbye(is_last=False))
            self._leaving = self.lingering = None
            self.changed.notify_all()
        start_thread(self._listen, channel)

    def _listen(self, channel: Channel) -> None:
        with suppress(OSError, ValueError):
            while (event := channel.receive()) is not None:
                match event:
                    case control.StartStaging():
                        self._on_stage()
                    case control.ClusterNews(ended, has_unseen_writer):
                        self._on_cluster(ended, has_unseen_writer)
                    case control.Done(succeeded):
                        self._finish(channel, succeeded)
        self._finish(channel, succeeded=False)
        channel.connection.close()

    def _finish(self, channel: Channel, succeeded: bool) -> None:
        with self.changed:
            if channel in self.working:
                self.working.remove(channel)
                if self.working:
                    channel.send(control.Goodbye(is_last=False))
                else:
                    self._leaving = channel
            if channel is self._leaving:
                self.lingering = channel if succeeded else None
            self.changed.notify_all()

    def tell_all(self, event: control.Event) -> None:
        with self.changed:
            for channel in filter(None, (*self.working, self._leaving)):
                channel.send(event)

    def tell_one(self, event: control.Event) -> None:
        """Tells one `run`, so that a user reads it once however many ranks the node has."""
        with self.changed:
            if channel := next(iter(self.working), self._leaving):
                channel.send(event)

    def tell_ready(self) -> None:
        with self.changed:
            self._ready = True
            self.tell_all(control.Ready())

    def warn(self, text: str, subject: Hashable = None, fallback: str | None = None) -> None:
        with self.changed:
            if (subject or text) in self._subjects:
                return
            self._subjects.add(subject or text)
            self.has_trouble |= bool(fallback)
        log.warning("%s", f"{text}; {fallback}" if fallback else text)
        (self.tell_all if fallback else self.tell_one)(control.Problem(text, fallback))

    def close(self) -> None:
        """Refuses new `run`s. Hold `changed`, so that none slips in between deciding and closing."""
        self._closed = True

    def say_goodbye(self) -> None:
        self.tell_all(control.Goodbye(is_last=True))
