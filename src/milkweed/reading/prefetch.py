"""Fills pieces that are likely to be read soon, with the turns that demand reads leave."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from milkweed.abi.layout import Flag
from milkweed.base.threads import start_thread
from milkweed.catalog import Catalog, is_seldom_read
from milkweed.pool import Placer
from milkweed.reading.policy.throttle import Throttle
from milkweed.reading.source_reader import SourceReader

IDLE_SECONDS = 10.0
INTERLEAVED = 8
LONGEST_TURN = 8  # pieces
BRIEF_SECONDS = 0.005  # a turn that is over by then keeps nobody waiting
log = logging.getLogger(__name__)


class Prefetch:
    """What a read says of those to come. Each unit is queued once."""

    def __init__(
        self,
        catalog: Catalog,
        source: SourceReader,
        fill: Callable[[range], None],
        placer: Placer,
        queued: memoryview,
    ) -> None:
        self._catalog, self._placer = catalog, placer
        self._source, self._fill = source, fill
        self._backlog = Backlog(source.throttle, self._fill_unless_aside)
        self._queued = queued  # by unit

    def rest_of_unit(self, piece: int) -> None:
        unit = self._catalog.unit_of(piece)
        if not self._queued[unit] and self._placer.is_holder(unit) and not self._is_aside(piece):
            self._queued[unit] = True
            pieces = self._catalog.pieces_of(unit)
            if self._source.is_packed(piece) and not self._catalog.flags_of(piece) & Flag.HUGE:
                # They come in one read, so the reader waits: a backlog would hold them in memory.
                return self._fill(pieces)
            if len(pieces) > 1 and is_seldom_read(self._catalog, self._catalog.entry_of(piece)):
                return None
            self._backlog.add(range(piece + 1, pieces.stop))
            self._backlog.add(range(pieces.start, piece))

    def _is_aside(self, piece: int) -> bool:
        return self._source.residence.is_in_memory and self._source.is_plain(piece)

    def _fill_unless_aside(self, pieces: range) -> None:
        if self._is_aside(pieces.start):
            self._queued[self._catalog.unit_of(pieces.start)] = False
        else:
            self._fill(pieces)

    def add_chunk(self, chunk: int) -> None:
        """Takes one that a reader in order is about to come to."""
        self._backlog.add(range(chunk, chunk + 1))


class Backlog:
    """Works off ranges of pieces, as many at once as the throttle allows."""

    def __init__(self, throttle: Throttle, fill: Callable[[range], None]) -> None:
        self._throttle, self._fill = throttle, fill
        self._ranges: deque[range] = deque()
        self._pieces = 0  # in all the ranges
        self._threads = self._working = 0
        self._wanted = threading.Condition(threading.Lock())

    def add(self, pieces: range) -> None:
        with self._wanted:
            if pieces:
                self._ranges.append(pieces)
                self._pieces += len(pieces)
                self._call_one_more()

    def _call_one_more(self) -> None:
        """Wakes one thread, which wakes the next: the reader who added the work must not wait."""
        if not self._has_a_turn():
            return
        if self._threads > self._working:
            self._wanted.notify()
            return
        with suppress(RuntimeError):  # the user's limit on processes
            start_thread(self._work)
            self._threads += 1

    def _has_a_turn(self) -> bool:
        return bool(self._ranges) and self._working < self._throttle.limit

    def _take_turn(self) -> range:
        pieces = self._ranges.popleft()
        # Long turns spare Python, but only a long backlog keeps all threads busy then.
        share, brief = self._pieces // self._throttle.limit, BRIEF_SECONDS / self._throttle.quickest
        turn = pieces[: min(max(share, int(brief), 1), LONGEST_TURN)]
        if rest := pieces[len(turn) :]:
            # Units take turns: some file systems open one file at a time in a directory.
            self._ranges.insert(INTERLEAVED, rest)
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
                    self._throttle.await_turn()
                    self._fill(turn)
                except Exception:
                    log.exception("failed to prefetch")
                finally:
                    self._wanted.acquire()
                self._working -= 1
            self._threads -= 1
