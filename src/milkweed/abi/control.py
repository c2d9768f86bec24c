"""The messages between `run` and its agent: one JSON array a line, on a Unix socket.

They are named tuples, since importing msgspec would delay the start of every command. One that has no
fields is false, so compare a message with None.
"""

import json
import socket
from contextlib import suppress
from typing import NamedTuple, get_args

BEAT_SECONDS = 0.5  # The agent shows this often that it is alive.


class Welcome(NamedTuple):
    pid: int


class Beat(NamedTuple):
    """The agent is alive."""


class Scanning(NamedTuple):
    found: int
    described: int


class Indexing(NamedTuple):
    """The progress through the archives, in bytes."""

    done: int
    total: int


class Staging(NamedTuple):
    """The fields of `Progress` in agent/staging.py."""

    total: int
    done: int
    failed: int
    without_room: int
    not_public: int
    finished: bool


class Problem(NamedTuple):
    """A warning for the user, as errors.Warn takes it."""

    text: str
    fallback: str | None


class Ready(NamedTuple):
    """The datasets are listed, and the cache is in use."""


class Goodbye(NamedTuple):
    is_last: bool  # No other `run` is left on this node.


class StartStaging(NamedTuple):
    """`milkweed stage` asks the agent to fill the cache."""


class ClusterNews(NamedTuple):
    """What Ray's driver knows of the other nodes: see `Orders` in ray/link.py."""

    ended: list[int]
    has_unseen_writer: bool


class Done(NamedTuple):
    """The command of this `run` has ended."""

    succeeded: bool


FromAgent = Welcome | Beat | Scanning | Indexing | Staging | Problem | Ready | Goodbye
Event = FromAgent | StartStaging | ClusterNews | Done
_EVENTS = {kind.__name__: kind for kind in get_args(Event)}


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._received = b""

    def send(self, event: Event) -> None:
        """Sends without blocking or failing, so that a stopped listener holds nobody up."""
        line = json.dumps([type(event).__name__, *event]).encode() + b"\n"
        with suppress(OSError):
            self.connection.send(line, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def receive(self) -> Event | None:
        """Returns None when the other end is gone; raises TimeoutError if the socket does."""
        while b"\n" not in self._received:
            try:
                more = self.connection.recv(65536)
            except ConnectionError:
                more = b""
            if not more:
                return None
            self._received += more
        line, self._received = self._received.split(b"\n", 1)
        name, *fields = json.loads(line)
        event: Event = _EVENTS[name](*fields)
        return event
