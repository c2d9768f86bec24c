"""Connections between agents: the handshake at both ends, and a message with its answer.

    callee: GREETING, a mode, a nonce
    caller: a mode, a share, a proof
    callee: a share, a proof

Each end proves that it has the pool's key by signing all that was said before. Until the caller has,
a connection costs one small buffer in one thread, for a short time. If either end's mode is ENCRYPTED,
the shares are public keys, and otherwise nonces.
"""

import ctypes
import hmac
import os
import selectors
import socket
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import msgspec

from milkweed.abi import pump
from milkweed.abi.layout import LAYOUT_VERSION, MAX_MESSAGE, SILENCE_MS, Op, Reply, Request, Status
from milkweed.abi.transfer_errors import TransferError
from milkweed.base.threads import start_thread
from milkweed.pool.encryption import (
    PUBLIC_SIZE,
    KeyPair,
    Keys,
    begin_link,
    is_encryption_required,
    require_encryption,
)
from milkweed.pool.messages import Answer, Message, decode_answer, encode
from milkweed.pool.roster import Address

SILENCE = SILENCE_MS / 1000
ANY_RELEASE = b"milkweed "
GREETING = ANY_RELEASE + b"%7d" % LAYOUT_VERSION
NONCE, PROOF = 16, 32
CLEAR, ENCRYPTED = b"c", b"e"
GREETING_SIZE, CALL_SIZE = len(GREETING) + 1 + NONCE, 1 + PUBLIC_SIZE + PROOF
HANDSHAKE_SECONDS = 2.0


def _proof(pool_key: bytes, role: bytes, said: bytes) -> bytes:
    return hmac.digest(pool_key, role + said, "sha256")


def _own_mode() -> bytes:
    return ENCRYPTED if is_encryption_required() else CLEAR


def _share(pair: KeyPair | None) -> bytes:
    return pair.public if pair else os.urandom(PUBLIC_SIZE)


def set_patience(descriptor: int, seconds: float) -> None:
    """Sets the kernel's timeouts rather than Python's, since the pump does the reading."""
    connection = socket.socket(fileno=descriptor)
    try:
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            limit = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
            connection.setsockopt(socket.SOL_SOCKET, option, limit)
    finally:
        connection.detach()


def _hand_over(connection: socket.socket, keys: Keys | None) -> int:
    begin_link(connection.fileno(), keys)
    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    # A peer that closed its end during a partition would otherwise cost a descriptor for hours.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
    _avoid_pacing(connection)
    set_patience(connection.fileno(), SILENCE)
    return connection.detach()


def _avoid_pacing(connection: socket.socket) -> None:
    """Replaces BBR, which is made for long paths: between nodes, its timers slow a transfer down."""
    with suppress(OSError):
        if connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
            # Every kernel has Reno, and lets any user choose it.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def dial(
    address: Address, pool_key: bytes, seconds: float = SILENCE, is_visitor: bool = False
) -> int:
    """Returns a connection. Raises TransferError: SILENT after a timeout, CLOSED for no agent of ours.

    A node that meets one which encrypts does so from then on. A visitor passes nothing on, and may
    call on other pools next, so it does not.
    """
    deadline = time.monotonic() + seconds

    def receive(size: int) -> bytes:
        received = b""
        while len(received) < size:
            connection.settimeout(max(deadline - time.monotonic(), 0.001))
            if not (more := connection.recv(size - len(received))):
                raise ConnectionError
            received += more
        return received

    with socket.socket(_family(address.host)) as connection:
        try:
            connection.settimeout(seconds)
            connection.connect((os.fsencode(address.host), address.port))
            if (said := receive(len(GREETING))) != GREETING:
                raise ConnectionError
            said += (mode := receive(1)) + receive(NONCE)
            pair = None if mode == _own_mode() == CLEAR else KeyPair.new()
            said += (call := (ENCRYPTED if pair else CLEAR) + _share(pair))
            connection.sendall(call + _proof(pool_key, b"caller", said))
            theirs = receive(PUBLIC_SIZE)
            if not hmac.compare_digest(receive(PROOF), _proof(pool_key, b"callee", said + theirs)):
                raise ConnectionError
            if pair and not is_visitor:
                require_encryption()
            return _hand_over(connection, pair and pair.keys_with(theirs, is_caller=True))
        except TimeoutError:
            raise TransferError(Status.SILENT) from None
        except (OSError, TypeError):
            raise TransferError(Status.CLOSED) from None


def is_an_agent(address: Address) -> bool:
    """Returns whether an agent of any release listens there."""
    with suppress(OSError, TypeError), socket.socket(_family(address.host)) as connection:
        connection.settimeout(HANDSHAKE_SECONDS / 2)
        connection.connect((os.fsencode(address.host), address.port))
        return connection.recv(len(ANY_RELEASE)) == ANY_RELEASE
    return False


def exchange(connection: int, message: Message) -> Answer:
    payload, reply = encode(message), Reply()
    status = pump.call(connection, Request(op=Op.MESSAGE, length=len(payload)), payload, reply)
    if status == Status.OK and reply.length > MAX_MESSAGE:
        status = Status.CLOSED
    if status == Status.OK:
        buffer = ctypes.create_string_buffer(reply.length)
        status = pump.receive_fully(connection, buffer, reply.length)
    if status != Status.OK:
        raise TransferError(status)
    try:
        answer: Answer = decode_answer(buffer.raw)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise TransferError(Status.CLOSED) from None
    return answer


@dataclass
class _Caller:
    greeting: bytes
    deadline: float
    received: bytes = b""


class Listener:
    """Listens, and passes on the connections that prove the key."""

    def __init__(
        self, host: str, port: int, most_waiting: int, admit: Callable[[int], None]
    ) -> None:
        self.pool_key = os.urandom(PROOF)
        self._listener = socket.create_server((host, port), family=_family(host), backlog=4096)
        self._listener.setblocking(False)
        self.address = Address(host, self._listener.getsockname()[1])
        self._most_waiting, self._admit = most_waiting, admit
        self._callers: dict[socket.socket, _Caller] = {}  # oldest first
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    @classmethod
    def on_any(
        cls, host: str, ports: Sequence[int] | None, most_waiting: int, admit: Callable[[int], None]
    ) -> Self:
        """Takes the first of the ports that is free; with None, any that the kernel gives."""
        *firsts, last = ports or [0]
        for port in firsts:
            with suppress(OSError):
                return cls(host, port, most_waiting, admit)
        return cls(host, last, most_waiting, admit)

    def open(self) -> None:
        start_thread(self._watch)

    def _watch(self) -> None:
        while True:
            ready = [
                key.fileobj for key, _ in self._selector.select(0.25 if self._callers else None)
            ]
            for connection in ready:
                if isinstance(connection, socket.socket) and connection in self._callers:
                    self._hear(connection)
            if self._listener in ready:
                self._greet()
            while self._callers:
                oldest, caller = next(iter(self._callers.items()))
                if caller.deadline > time.monotonic() and len(self._callers) <= self._most_waiting:
                    break
                self._stop_waiting_for(oldest).close()

    def _greet(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            time.sleep(0.01)  # out of descriptors, the listener stays readable
            return
        greeting = GREETING + _own_mode() + os.urandom(NONCE)
        caller = _Caller(greeting, time.monotonic() + HANDSHAKE_SECONDS)
        try:
            connection.setblocking(False)
            connection.send(greeting)
            self._selector.register(connection, selectors.EVENT_READ)
            self._callers[connection] = caller
        except OSError:
            connection.close()

    def _hear(self, connection: socket.socket) -> None:
        caller, more = self._callers[connection], b""
        with suppress(OSError):
            more = connection.recv(CALL_SIZE - len(caller.received))
        caller.received += more
        if more and len(caller.received) < CALL_SIZE:
            return
        call, proof = caller.received[:-PROOF], caller.received[-PROOF:]
        with self._stop_waiting_for(connection), suppress(OSError):
            if hmac.compare_digest(proof, _proof(self.pool_key, b"caller", caller.greeting + call)):
                self._welcome(connection, caller.greeting + call, call[:1], call[1:])

    def _welcome(self, connection: socket.socket, said: bytes, mode: bytes, theirs: bytes) -> None:
        if mode != CLEAR:
            require_encryption()
        elif is_encryption_required():
            return  # Encryption has begun since the greeting. The caller tries again.
        share = _share(pair := None if mode == CLEAR else KeyPair.new())
        connection.send(share + _proof(self.pool_key, b"callee", said + share))
        self._admit(_hand_over(connection, pair and pair.keys_with(theirs, is_caller=False)))

    def _stop_waiting_for(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        del self._callers[connection]
        return connection
