"""The driver's connection to a node's agent host: orders go one way, and a report answers each.

Each message has its sender's whole state, so neither side keeps track of what the other has heard.
It is always encrypted, since it carries the pool's key. Only the two ends' public keys go through Ray.
"""

import socket
import time
from base64 import b64decode, b64encode
from contextlib import suppress
from typing import Self, TypeVar

import msgspec
from nacl import bindings as sodium
from nacl.exceptions import CryptoError

from milkweed.pool import Keys

SILENCE_SECONDS = 60
PROVING_SECONDS = 2.0
HEADER_SIZE = sodium.crypto_secretstream_xchacha20poly1305_HEADERBYTES
OPENING_SIZE = HEADER_SIZE + sodium.crypto_secretstream_xchacha20poly1305_ABYTES
FOR_THE_JOB = "all nodes: "  # starts a line that the driver must not put down to one node


class Orders(msgspec.Struct, frozen=True):
    contacts: list[bytes] = []  # some agents' files, as pool/meeting.py makes them
    nodes: int = 0  # how many agents start together; 0 until this one may
    ended: frozenset[int] = frozenset()  # the ids of agents whose nodes Ray has declared dead
    has_unseen_writer: bool = False  # some node's tasks may change a dataset, and no agent hears
    succeeded: bool | None = None  # None until the agent host is to end


class Report(msgspec.Struct, frozen=True):
    node_id: int = 0  # its agent's
    has_unseen_writer: bool = False
    contact: bytes | None = None
    lines: list[str] = []  # printed since the last report
    has_started: bool = False  # it has made the session, or will make none
    is_settled: bool = False  # the cache is in use, or will not be
    has_ended: bool = False
    trouble: str | None = None  # why the node runs uncached, wholly or in part
    is_mistake: bool = False  # The trouble is the user's mistake.


Message = TypeVar("Message", Orders, Report)


class Link:
    """An encrypted connection. Its methods raise OSError once the other side is lost."""

    def __init__(self, connection: socket.socket, keys: Keys) -> None:
        """Each end opens a stream with an empty message, which proves its key."""
        self._connection, self._lines = connection, connection.makefile("rb")
        self._out = sodium.crypto_secretstream_xchacha20poly1305_state()
        self._in = sodium.crypto_secretstream_xchacha20poly1305_state()
        try:
            header = sodium.crypto_secretstream_xchacha20poly1305_init_push(self._out, keys.sending)
            connection.sendall(header + self._seal(b""), socket.MSG_NOSIGNAL)
            if len(opening := self._lines.read(OPENING_SIZE)) < OPENING_SIZE:
                raise ConnectionError("the connection has ended")
            header = opening[:HEADER_SIZE]
            sodium.crypto_secretstream_xchacha20poly1305_init_pull(self._in, header, keys.receiving)
            self._unseal(opening[HEADER_SIZE:])
        except OSError:
            self.close()
            raise

    @classmethod
    def dial(cls, address: tuple[str, int], keys: Keys) -> Self:
        return cls(socket.create_connection(address, SILENCE_SECONDS), keys)

    @classmethod
    def accept(cls, listener: socket.socket, keys: Keys) -> Self:
        """Returns the first connection that proves the keys, and closes the listener."""
        deadline = time.monotonic() + SILENCE_SECONDS
        with listener:
            while (left := deadline - time.monotonic()) > 0:
                listener.settimeout(left)
                connection = listener.accept()[0]
                connection.settimeout(PROVING_SECONDS)
                with suppress(OSError):
                    link = cls(connection, keys)
                    _wait_while_its_host_lives(connection)
                    return link
        raise TimeoutError

    def send(self, message: Orders | Report) -> None:
        line = b64encode(self._seal(msgspec.json.encode(message))) + b"\n"
        self._connection.sendall(line, socket.MSG_NOSIGNAL)

    def receive(self, kind: type[Message]) -> Message:
        try:
            return msgspec.json.decode(self._unseal(b64decode(self._lines.readline())), type=kind)
        except (msgspec.DecodeError, ValueError):
            raise ConnectionError("the connection has ended") from None

    def _seal(self, plain: bytes) -> bytes:
        return sodium.crypto_secretstream_xchacha20poly1305_push(self._out, plain)

    def _unseal(self, sealed: bytes) -> bytes:
        try:
            return sodium.crypto_secretstream_xchacha20poly1305_pull(self._in, sealed)[0]
        except CryptoError:
            raise ConnectionError("the connection has ended, or was tampered with") from None

    def close(self) -> None:
        self._lines.close()
        self._connection.close()


def _wait_while_its_host_lives(connection: socket.socket) -> None:
    """Replaces the timeout by keepalives, since a driver may be silent for long, as in a debugger."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, SILENCE_SECONDS)
