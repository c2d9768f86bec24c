"""The threads that take requests from the pump's serving loop, and answer those it leaves to us."""

import ctypes
import logging
import os
import socket
import time
from collections.abc import Callable
from typing import Any

import msgspec

from milkweed import pump
from milkweed.agent.cache import Cache
from milkweed.agent.fills import Served
from milkweed.errors import SourceError, TransferError, Warn
from milkweed.layout import Op, Reply, Status
from milkweed.pool.messages import Answer, Message, decode_message, encode
from milkweed.pool.peers import PeerLostError
from milkweed.store.copies import OUT_OF_DESCRIPTORS
from milkweed.threads import start_thread

MOST_THREADS = 4096  # a leader has one waiting for each node that joins
log = logging.getLogger(__name__)


class Requests:
    def __init__(
        self,
        shims: socket.socket,
        cache: Callable[[], Cache],
        answer: Callable[[Message], Answer],
        warn: Warn,
    ) -> None:
        """`cache` waits until there is one."""
        self._shims, self._cache, self._answer, self._warn = shims, cache, answer, warn
        shims.setblocking(False)
        if not pump.start_serving(shims.fileno()):
            raise pump.last_error()
        start_thread(self._keep_a_thread_free)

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
                if isinstance(error, SourceError):
                    self._warn(f"cannot read the source: {error.cause}", "source")
                status = error.status if error.status < Status.CLOSED else Status.REFUSED
                pump.reply_with_bytes(exchange, Reply(status=status), None)
            except OSError as error:
                scarce = error.errno in OUT_OF_DESCRIPTORS
                advice = "; raise `ulimit -n`" if scarce else ""
                self._warn(f"some reads go to the source: {error.strerror}{advice}", error.errno)
            except (PeerLostError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
                log.info("refused a request: %r", error)
            except Exception as error:
                log.exception("failed to answer a request")
                self._warn(f"some reads go to the source after a fault of ours: {error!r}", "bug")
            finally:
                pump.finish_request(exchange)  # which refuses whatever is still unanswered

    def _handle(self, exchange: Any) -> None:
        incoming = exchange.contents
        request = incoming.request
        if request.op == Op.MESSAGE:
            message = decode_message(ctypes.string_at(incoming.payload, request.length))
            payload = encode(self._answer(message))
            pump.reply_with_bytes(exchange, Reply(length=len(payload)), payload)
            return
        cache, piece = self._cache(), request.piece
        if request.op == Op.OPEN:
            if after_silence := bool(incoming.silent_route):
                cache.peers.lose(incoming.silent_route - 1, "it has gone silent")
            self._hand_over(exchange, cache.reader_of(piece).open(piece, after_silence))
        elif request.op == Op.READ:
            self._hand_over(exchange, cache.reader_of(piece).read(request))
        elif request.op == Op.COPY_WHOLE:
            self._hand_over(exchange, cache.reader_of(piece).copy_whole(request))
        elif request.op == Op.FETCH:
            served = cache.reads.serve_peer(request)
            reply = Reply(window_pays=cache.reads.window_trial.pays(), checksum=served.checksum)
            pump.reply_with_content(exchange, reply, served.descriptor)
            os.close(served.descriptor)
        else:
            cache.changes.announce(ctypes.string_at(incoming.payload, request.length))
            pump.reply_with_bytes(exchange, Reply(), None)

    def _hand_over(self, exchange: Any, served: Served) -> None:
        offset = exchange.contents.request.offset - served.starts_at
        pump.reply_with_descriptor(
            exchange, Reply(served.status, served.origin, offset=offset), served.descriptor
        )
        os.close(served.descriptor)
