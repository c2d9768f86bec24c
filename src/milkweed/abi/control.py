"""What `run` and its agent say to each other: one JSON object a line, on a Unix socket."""

import json
import socket
from enum import StrEnum
from typing import Any

BEAT_SECONDS = 0.5


class Kind(StrEnum):
    # From the agent
    WELCOME = "welcome"  # pid
    BEAT = "beat"
    SCANNING = "scanning"  # found, described
    INDEXING = "indexing"  # done, total: the bytes of archives
    STAGING = "staging"  # done, total, failed, without_room, not_public, finished
    WARNING = "warning"  # text, fallback
    READY = "ready"
    GOODBYE = "goodbye"  # last
    # From `run`
    STAGE = "stage"
    CLUSTER = "cluster"  # ended, has_unseen_writer: as in ray/link.py
    DONE = "done"  # succeeded


Event = dict[str, Any]


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._received = b""

    def send(self, kind: Kind, **fields: object) -> None:
        """Never blocks or fails: a stopped or dead listener must not hold up the speaker."""
        line = json.dumps({"kind": kind, **fields}).encode() + b"\n"
        try:
            self.connection.send(line, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except OSError:
            return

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
        event: Event = json.loads(line)
        return event
