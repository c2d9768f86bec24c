"""Fills pieces that are likely to be read soon, behind all demand reads."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from milkweed.agent.fills import Fills
from milkweed.agent.holders import PATIENCE_SECONDS
from milkweed.agent.throttle import Throttle
from milkweed.catalog.mapped import Catalog
from milkweed.pool.placer import Placer
from milkweed.threads import start_thread

CHUNKS_AHEAD = 4
IDLE_SECONDS = 10.0
INTERLEAVED = 8
LONGEST_TURN = 8  # pieces
log = logging.getLogger(__name__)


class Prefetch:
    """What a read says of those to come. Each unit is queued once, and fills only pinned room."""

    def __init__(self, catalog: Catalog, fills: Fills, placer: Placer) -> None:
        self._catalog, self._fills, self._placer = catalog, fills, placer
        self._pinned = placer.placement.pinned
        self._backlog = Backlog(fills.supply.throttle, self._fill)
        self._queued = bytearray(len(catalog.units))

    def rest_of_unit(self, piece: int) -> None:
        unit = self._catalog.unit_of(piece)
        if not self._queued[unit] and unit in self._pinned:
            self._queued[unit] = True
            pieces = self._catalog.pieces_of(unit)
            self._backlog.add(range(piece + 1, pieces.stop))
            self._backlog.add(range(pieces.start, piece))

    def next_chunks(self, chunk: int) -> None:
        for piece in self._catalog.chunks_from(chunk)[1 : 1 + CHUNKS_AHEAD]:
            if not self._queued[unit := self._catalog.unit_of(piece)]:
                self._queued[unit] = True
                self._backlog.add(range(piece, piece + 1))

    def _fill(self, pieces: range) -> None:
        unit = self._catalog.unit_of(pieces.start)
        if unit not in self._pinned:
            self._placer.locate([unit], PATIENCE_SECONDS)
        if unit in self._pinned:
            self._fills.ahead_of_need(pieces)


class Backlog:
    """Works off runs of pieces, as many at once as the throttle allows."""

    def __init__(self, throttle: Throttle, fill: Callable[[range], None]) -> None:
        self._throttle, self._fill = throttle, fill
        self._runs: deque[range] = deque()
        self._pieces = 0  # in all the runs
        self._threads = self._working = 0
        self._wanted = threading.Condition(threading.Lock())

    def add(self, pieces: range) -> None:
        with self._wanted:
            if pieces:
                self._runs.append(pieces)
                self._pieces += len(pieces)
                self._call_one_more()

    def _call_one_more(self) -> None:
        """Which calls the next in turn, so that the reader who started it all does not wait."""
        if not self._has_a_turn():
            return
        if self._threads > self._working:
            self._wanted.notify()
            return
        with suppress(RuntimeError):  # the user's limit on processes
            start_thread(self._work)
            self._threads += 1

    def _has_a_turn(self) -> bool:
        return bool(self._runs) and self._working < self._throttle.limit

    def _take_turn(self) -> range:
        pieces = self._runs.popleft()
        # Long turns spare Python, but only a long backlog keeps all threads busy then.
        turn = pieces[: min(self._pieces // self._throttle.limit, LONGEST_TURN) or 1]
        if rest := pieces[len(turn) :]:
            # Runs take turns: some file systems open one file at a time in a directory.
            self._runs.insert(INTERLEAVED, rest)
        self._pieces -= len(turn)
        return turn

    def _work(self) -> None:
        with self._wanted:
            while self._wanted.wait_for(self._has_a_turn, IDLE_SECONDS):
                turn = self._take_turn()
                self._working += 1
                self._call_one_more()
                self._wanted.release()
                try:
                    self._throttle.await_room()
                    self._fill(turn)
                except Exception:
                    log.exception("failed to prefetch")
                finally:
                    self._wanted.acquire()
                self._working -= 1
            self._threads -= 1
