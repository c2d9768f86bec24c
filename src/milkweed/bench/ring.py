"""The nodes of a benchmark meet as a job's do, and each reads from the next."""

import ctypes
import os
import socket
import time
from contextlib import suppress
from typing import IO

from milkweed import pump
from milkweed.bench.places import BLOCK, Timer, forget
from milkweed.errors import MilkweedError, TransferError
from milkweed.layout import MAX_MESSAGE, Op, Reply, Request, Status
from milkweed.pool.barrier import Barrier
from milkweed.pool.meeting import Meeting
from milkweed.pool.messages import (
    Answer,
    Join,
    Member,
    Milestone,
    Reach,
    Roster,
    decode_message,
    encode,
)
from milkweed.pool.peers import Peers
from milkweed.pool.wire import Gate, dial, set_patience
from milkweed.private import make_private
from milkweed.session import meeting_topic
from milkweed.settings import Settings
from milkweed.threads import Workers, start_thread

DISK, MEMORY = 0, 1  # as the piece of a request
PATIENCE_SECONDS = 600


class Ring:
    def __init__(self, settings: Settings, files: dict[int, IO[bytes]]) -> None:
        assert settings.pool
        self._files, self._barrier, self._workers = files, Barrier(), Workers(4096)
        self._made = [path for path in (settings.pool, *settings.pool.parents) if not path.exists()]
        directory = make_private(settings.pool, meeting_topic(settings) + "-bench")
        self._gate = Gate(settings.listen, 0, 1024, lambda fd: start_thread(self._serve, fd))
        token, sizes = os.urandom(8).hex(), [tier.size for tier in settings.tiers]
        me = Member(token, token, self._gate.address, sum(sizes), max(sizes, default=0))
        self._meeting = Meeting(directory, settings.nodes, settings.join_timeout, self._gate, me)
        self._me = me

    def meet(self) -> None:
        self._gate.open()
        roster = self._meeting.attend(lambda: None, unique=False)
        if not isinstance(roster, Roster):
            raise MilkweedError("the other nodes went on without this one: raise --join-timeout")
        self.peers = Peers(roster, roster.members.index(self._me), self._gate.key)

    def timer(self, place: int) -> Timer:
        address = self.peers.roster.members[(self.peers.me + 1) % self.peers.count].address
        connection, buffer = dial(address, self._gate.key), ctypes.create_string_buffer(BLOCK)
        set_patience(connection, PATIENCE_SECONDS)

        def timer(size: int) -> float:
            started = time.perf_counter()
            status = pump.call(
                connection, Request(Op.FETCH, piece=place, length=size), None, Reply()
            )
            for start in range(0, size, BLOCK):
                status = status or pump.receive_fully(connection, buffer, min(BLOCK, size - start))
            if status:
                raise TransferError(status)
            return time.perf_counter() - started

        return timer

    def wait_for_all(self, milestone: Milestone) -> None:
        self._barrier.wait(self.peers, milestone)

    def tidy(self) -> None:
        self._meeting.tidy()
        for directory in (self._meeting.directory, *self._made):
            with suppress(OSError):
                directory.rmdir()

    def _serve(self, descriptor: int) -> None:
        with socket.socket(fileno=descriptor) as connection, suppress(OSError, ValueError):
            set_patience(descriptor, 0)
            while frame := connection.recv(ctypes.sizeof(Request), socket.MSG_WAITALL):
                request = Request.from_buffer_copy(frame)
                if request.op == Op.MESSAGE:
                    self._reply(
                        connection,
                        connection.recv(min(request.length, MAX_MESSAGE), socket.MSG_WAITALL),
                    )
                elif file := self._files.get(request.piece):
                    connection.sendall(bytes(Reply(length=request.length)), socket.MSG_MORE)
                    sent = 0
                    while sent < request.length and (
                        more := os.sendfile(descriptor, file.fileno(), sent, request.length - sent)
                    ):
                        sent += more
                    forget(file.fileno())
                else:
                    connection.sendall(bytes(Reply(Status.REFUSED)))

    def _reply(self, connection: socket.socket, payload: bytes) -> None:
        answer = self._workers.submit(self._answer, payload)
        while True:
            try:
                content = encode(answer.result(timeout=0.5))
            except TimeoutError:
                connection.sendall(bytes(Reply(Status.WAIT)))
            else:
                return connection.sendall(bytes(Reply(length=len(content))) + content)

    def _answer(self, payload: bytes) -> Answer:
        message = decode_message(payload)
        if isinstance(message, Join):
            return self._meeting.welcome(message.member)
        return self._barrier.answer(message.milestone) if isinstance(message, Reach) else None
