"""Takes requests for content from shims, peers and the pump, and gives each to the executor."""

import os
import threading
from concurrent.futures import Future, wait
from contextlib import nullcontext

from milkweed.abi.layout import SMALL_FILE, Op, Request, Status, Want
from milkweed.base.threads import Workers
from milkweed.catalog import Catalog
from milkweed.pool import SILENCE, Peers, Served
from milkweed.reading.executor import Executor, Read
from milkweed.reading.plan import Need, may_answer_early
from milkweed.reading.read_patterns import ReadPatterns
from milkweed.store import Copies

# Other jobs get this many reads at once, so that our own readers get their turn at the source.
READS_FOR_OTHER_JOBS = 8
# An open of a large shard waits this long. After that the program gets a stream.
OPEN_SECONDS = 0.25
MOST_EARLY = 256  # This many such shards are loaded at once.


class Requests:
    def __init__(self, catalog: Catalog, copies: Copies, peers: Peers, executor: Executor) -> None:
        self._copies, self._peers, self._executor = copies, peers, executor
        self._patterns = ReadPatterns(catalog, executor.weights, executor.trials)
        self._loaders, self._turns_for_other_jobs = (
            Workers(MOST_EARLY),
            threading.Semaphore(READS_FOR_OTHER_JOBS),
        )

    def serve(self, request: Request, silent_peer: int | None = None) -> Served:
        """Answers a request. `silent_peer` is one that the pump has already waited for in vain."""
        executor = self._executor
        silent_node = None if silent_peer is None else self._peers.node_numbered(silent_peer)
        if silent_node:
            self._peers.lose(silent_node, "it has gone silent")
        if request.op == Op.AHEAD:
            executor.prefetch.add_chunk(request.piece)
            return Served(Status.OK)
        need = self._patterns.take_in(request)
        executor.prefetch.rest_of_unit(request.piece)
        read = executor.begin(need, request)
        if silent_node:
            read.has_lost_a_peer, read.deadline = True, read.deadline - SILENCE
        return self._serve_peer(read) if request.op == Op.FETCH else self._serve_program(read)

    def _serve_program(self, read: Read) -> Served:
        if read.facts.need == Need.FILE and read.facts.size >= SMALL_FILE:
            self._executor.whole_copies.read_ahead_of(read.piece)
        is_cold = may_answer_early(read.facts) and not self._copies.has(read.piece)
        if not (is_cold and self._patterns.is_read_by_calls(read.piece)):
            return self._executor.carry_out(read)
        read.request = Request.from_buffer_copy(read.request)  # The pump reuses its own.
        loading = self._loaders.submit(self._executor.carry_out, read)
        while not wait([loading], OPEN_SECONDS).done:
            if read.facts.has_room:  # A stream would not keep a copy in the window.
                loading.add_done_callback(_discard)
                return Served(Status.STREAM)
        return loading.result()

    def _serve_peer(self, read: Read) -> Served:
        executor, need, request = self._executor, read.facts.need, read.request
        if need == Need.AS_HOLDER and read.facts.size < SMALL_FILE:
            executor.publish_if_held(read)
        # Whoever asks for a spare may have a turn on its own node, so it must not wait for one here.
        waits = need < Need.AS_SPARE and request.job != self._peers.job
        with self._turns_for_other_jobs if waits else nullcontext():
            served = executor.carry_out(read)
            is_there = served.descriptor >= 0
            if is_there and self._copies.is_in_doubt(request, served.descriptor, -served.starts_at):
                os.close(served.descriptor)
                request.flags |= Want.RECHECKED
                served = executor.carry_out(executor.begin(need, request))
        return served._replace(window_pays=executor.trials.window_pays_here)


def _discard(loading: Future[Served]) -> None:
    if not loading.exception():
        loading.result().discard()
