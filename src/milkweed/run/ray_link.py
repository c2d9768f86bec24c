"""The connection between the driver and a node's keeper: orders go one way, and a report answers each.

Each message has its sender's whole state, so neither side keeps track of what the other has heard.
"""

import hmac
import socket
import time
from contextlib import suppress
from typing import Self, TypeVar

import msgspec

SILENCE_SECONDS = 60
PROVING_SECONDS = 2.0
EVERYONE = "fence.all.ray"  # no agent has been told of this fence, so it stops them all


class Orders(msgspec.Struct, frozen=True):
    fences: frozenset[str]  # of all nodes
    complete_as_of: int  # on the keeper's clock: no fence that was made before this is missing
    contacts: list[bytes]  # some agents' files, as pool/meeting.py makes them
    nodes: int  # how many agents start together; 0 until this one may
    succeeded: bool | None  # None until the keeper is to end


class Report(msgspec.Struct, frozen=True):
    now: int = 0  # on the keeper's clock
    fences: frozenset[str] = frozenset()  # this node's own
    contact: bytes | None = None
    lines: list[str] = []  # printed since the last report
    has_started: bool = False  # it has made the session, or will make none
    is_settled: bool = False  # the cache is in use, or will not be
    has_ended: bool = False
    trouble: str | None = None  # why the node runs uncached, wholly or in part
    is_mistake: bool = False  # that trouble is the user's


Message = TypeVar("Message", Orders, Report)


class Link:
    """Its methods raise OSError once the other side is lost."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._lines = connection, connection.makefile("rb")

    @classmethod
    def dial(cls, address: tuple[str, int], secret: bytes) -> Self:
        connection = socket.create_connection(address, SILENCE_SECONDS)
        connection.sendall(secret)
        return cls(connection)

    @classmethod
    def accept(cls, listener: socket.socket, secret: bytes) -> Self:
        """The secret came through Ray. It is good for one call, since the listener then closes."""
        deadline = time.monotonic() + SILENCE_SECONDS
        with listener:
            while (left := deadline - time.monotonic()) > 0:
                listener.settimeout(left)
                connection = listener.accept()[0]
                connection.settimeout(PROVING_SECONDS)
                with suppress(OSError):
                    if hmac.compare_digest(connection.recv(len(secret)), secret):
                        _wait_while_its_host_lives(connection)
                        return cls(connection)
                connection.close()
        raise TimeoutError

    def send(self, message: Orders | Report) -> None:
        self._connection.sendall(msgspec.json.encode(message) + b"\n", socket.MSG_NOSIGNAL)

    def receive(self, kind: type[Message]) -> Message:
        try:
            return msgspec.json.decode(self._lines.readline(), type=kind)
        except msgspec.DecodeError:
            raise ConnectionError("the connection has ended") from None

    def close(self) -> None:
        self._lines.close()
        self._connection.close()


def _wait_while_its_host_lives(connection: socket.socket) -> None:
    """A driver may be silent for long, as in a debugger."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, SILENCE_SECONDS)
