"""The threads that take requests from the pump's serving loop, and answer those it leaves to us."""

import ctypes
import logging
import os
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from milkweed.abi import pump
from milkweed.abi.layout import Op, Reply, Request, Status
from milkweed.abi.transfer_errors import TransferError
from milkweed.base.threads import start_thread
from milkweed.catalog import Catalog
from milkweed.errors import Warn, warn_of_fault
from milkweed.pool.messages import Answer, Message, decode_message, encode
from milkweed.pool.peers import PeerLostError

MOST_THREADS = 4096
REASSURE_SECONDS = 0.5
log = logging.getLogger(__name__)


class Served(NamedTuple):
    """The answer to a request for content."""

    status: int
    descriptor: int = -1  # Whoever gets it must close it.
    origin: int = 0
    checksum: int = 0
    starts_at: int = 0  # where in the piece the descriptor's first byte lies, or how far before it
    window_pays: bool = True

    def discard(self) -> int:
        """Closes the descriptor, if there is one. Returns the status."""
        if self.descriptor >= 0:
            os.close(self.descriptor)
        return self.status


class Server:
    """Serves requests; a process has one. A handler may wait, or raise TransferError to refuse."""

    def __init__(
        self,
        shims: socket.socket | None,
        catalog: Catalog,
        *,
        on_read: Callable[[Request, int | None], Served],
        on_message: Callable[[Message], Answer],
        on_call: Callable[[int, bytes], int] = lambda op, content: Status.REFUSED,
        warn: Warn,
    ) -> None:
        """`on_read` also gets the number of the peer, if any, that the pump has waited for in vain.

        `on_call` gets a shim's requests that are not for content, and returns a Status.
        """
        self._catalog = catalog  # the pump keeps a pointer into it
        self._shims, self._warn = shims, warn  # The socket must outlive this call.
        self._on_read, self._on_message, self._on_call = on_read, on_message, on_call
        pump.serve_from(catalog.view)
        if shims:
            shims.setblocking(False)
        if not pump.start_serving(shims.fileno() if shims else -1):
            raise pump.last_error()
        start_thread(self._keep_a_thread_free)
        start_thread(self._reassure_askers)

    def _reassure_askers(self) -> None:
        while True:
            time.sleep(REASSURE_SECONDS)
            pump.reassure_askers()

    def _keep_a_thread_free(self) -> None:
        for _ in range(MOST_THREADS):
            try:
                start_thread(self._serve)
            except RuntimeError:
                time.sleep(0.1)
            pump.await_shortage()

    def _serve(self) -> None:
        exchange = pump.new_exchange()
        while True:
            pump.next_request(exchange)
            try:
                self._handle(exchange)
            except TransferError as error:
                status = error.status if error.status < Status.CLOSED else Status.REFUSED
                pump.reply_with_bytes(exchange, Reply(status=status), None)
            except OSError as error:
                warn_of_fault(self._warn, error)
            except (PeerLostError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
                log.info("refused a request: %r", error)
            except Exception as error:
                log.exception("failed to answer a request")
                self._warn(f"some reads go to the source after a fault of ours: {error!r}", "bug")
            finally:
                pump.finish_request(exchange)  # This refuses whatever is still unanswered.

    def _handle(self, exchange: Any) -> None:
        incoming = exchange.contents
        request = incoming.request
        if request.op == Op.MESSAGE:
            message = decode_message(ctypes.string_at(incoming.payload, request.length))
            payload = encode(self._on_message(message))
            pump.reply_with_bytes(exchange, Reply(length=len(payload)), payload)
        elif request.op == Op.TIER:
            directory = os.open(self._catalog.places.tiers[0].value, os.O_PATH)
            _reply(exchange, request, Served(Status.OK, directory))
        elif Op.DOUBT <= request.op <= Op.LEARN:
            status = self._on_call(request.op, ctypes.string_at(incoming.payload, request.length))
            pump.reply_with_bytes(exchange, Reply(status), None)
        else:
            silent_peer = incoming.silent_peer - 1 if incoming.silent_peer else None
            served = self._on_read(request, silent_peer)
            if request.op != Op.AHEAD:
                _reply(exchange, request, served)


def _reply(exchange: Any, request: Request, served: Served) -> None:
    """Sends a peer the bytes, or a shim the descriptor."""
    if served.descriptor < 0:
        pump.reply_with_bytes(exchange, Reply(served.status), None)
        return
    offset = request.offset - served.starts_at
    if request.op == Op.FETCH:
        reply = Reply(window_pays=served.window_pays, offset=offset, checksum=served.checksum)
        pump.reply_with_content(exchange, reply, served.descriptor)
    else:
        reply = Reply(served.status, served.origin, offset=offset)
        pump.reply_with_descriptor(exchange, reply, served.descriptor)
    os.close(served.descriptor)
