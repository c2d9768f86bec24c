"""Gathers whole local copies of huge files from the pool, for programs that go round `read`.

Any number of passes over a file may run at once, or stop half-way: each only adds the chunks that it
finds missing, and the store publishes the copy when the last has come.
"""

import logging
import os
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from milkweed.abi.layout import Status
from milkweed.abi.transfer_errors import TransferError
from milkweed.base.threads import KeyedLock, Workers
from milkweed.catalog import Catalog, Weights
from milkweed.errors import Warn
from milkweed.pool import Placer, Served
from milkweed.store import Copies, Copy, TierFailedError

# This many chunks come at once: if a program waits, and if none does.
AWAITED_AT_ONCE, BACKGROUND_AT_ONCE = 12, 4
MOST_TRIES = 3  # A copy in the background is tried this often.
# A job loads a few models. If it wants more, they are a dataset, and it will want the old ones too.
MOST_NEW_MODELS = 4
log = logging.getLogger(__name__)


def _always() -> bool:
    return True


class WholeCopies:
    def __init__(
        self,
        catalog: Catalog,
        placer: Placer,
        copies: Copies,
        weights: Weights,
        keep: Callable[[int], Served],
        warn: Warn,
    ) -> None:
        self._catalog, self._placer, self._weights, self._keep = catalog, placer, weights, keep
        self._copies, self._warn = copies, warn
        self._awaited, self._background = Workers(AWAITED_AT_ONCE), Workers(BACKGROUND_AT_ONCE)
        self._files, self._one_waiter = Workers(1), KeyedLock()
        self._started: set[int] = set()  # One that has had all its tries stays in this set.
        self._failures = Counter[int]()
        self._read_ahead: set[int] = set()
        self._in_hand: list[int] = []  # once for each thread that is gathering it
        # Older copies have given way to these models, each known by its first shard.
        self._new_models: set[int] = set()
        self._lock = threading.Lock()

    def wait_for(self, piece: int) -> Copy | None:
        """Returns None if there is no room; raises TransferError if the making has failed."""
        with self._one_waiter(piece), self._taken_in_hand(piece):
            if not self._copies.is_ready(piece) and not self._make_room(piece):
                return None
            is_new = not self._copies.has(piece)
            self._gather(piece, self._awaited, _always)
            if copy := self._copies.open(piece):
                return copy._replace(is_new=is_new)
            if self._placer.has_room(self._catalog.unit_of(piece)):
                raise TransferError(Status.REFUSED)
            return None

    def start(self, piece: int, is_wanted: Callable[[], bool] = _always) -> bool:
        """Makes the copy in the background, or verifies it. Returns whether there is room."""
        if not self._placer.keep_whole(piece):
            return False
        with self._lock:
            if piece not in self._started:
                self._started.add(piece)
                self._files.submit(self._make, piece, is_wanted).add_done_callback(
                    self._tell_of_bug
                )
        return True

    def is_done_with(self, piece: int) -> bool:
        return self._copies.is_ready(piece) or self._catalog.has_changed(piece)

    def read_ahead_of(self, piece: int) -> None:
        """Fetches a model's other shards, if the piece is one."""
        with self._lock:
            if piece not in self._read_ahead:
                self._read_ahead.add(piece)
                reading = self._files.submit(self._read_later_shards, piece, priority=-1)
                reading.add_done_callback(self._tell_of_bug)

    @contextmanager
    def _taken_in_hand(self, piece: int) -> Iterator[None]:
        self._in_hand.append(piece)
        try:
            yield
        finally:
            self._in_hand.remove(piece)

    def _make_room(self, piece: int) -> bool:
        """Returns whether there is room, once unused whole copies have given way."""
        if self._placer.keep_whole(piece):
            return True
        shards = {piece, *self._weights.later_shards(piece)}
        if len(self._new_models | {min(shards)}) > MOST_NEW_MODELS:
            return False
        unused = [p for p in self._catalog.huge_files if p not in shards and self._is_unused(p)]
        if has_room := self._placer.keep_whole(piece, instead_of=unused):
            self._new_models.add(min(shards))
        return has_room

    def _is_unused(self, piece: int) -> bool:
        """Returns whether this job has no use for it. An earlier job's is ready only once opened."""
        is_coming = piece in self._in_hand or piece in self._started
        return self._catalog.has_changed(piece) or not (is_coming or self._copies.is_ready(piece))

    def _tell_of_bug(self, work: Future[None]) -> None:
        if error := work.exception():
            log.error("failed to make a whole copy", exc_info=error)
            self._warn(f"a file has no whole copy after a fault of ours: {error!r}", "bug")

    def _read_later_shards(self, piece: int) -> None:
        shards = self._weights.later_shards(piece)
        with self._lock:
            shards = [shard for shard in shards if shard not in self._read_ahead]
            self._read_ahead.update(shards)
        for shard in filter(self._catalog.is_cacheable, shards):
            if not self._catalog.is_whole_huge_file(shard):
                self._background.submit(self._keep_one, shard)
                continue
            with self._taken_in_hand(shard):
                if self._make_room(shard):  # only now, or it might take an earlier one's
                    self._make(shard, _always)

    def _make(self, piece: int, is_wanted: Callable[[], bool]) -> None:
        try:
            self._gather(piece, self._background, is_wanted)
        except (TransferError, OSError) as error:
            log.warning("no whole copy of piece %d: %r", piece, error)
            self._failures[piece] += 1
        if self._failures[piece] < MOST_TRIES:
            self._started.discard(piece)

    def _gather(self, piece: int, workers: Workers, is_wanted: Callable[[], bool]) -> None:
        with self._copies.turn_to_make(piece):
            self._add_chunks(piece, workers, is_wanted)

    def _add_chunks(self, piece: int, workers: Workers, is_wanted: Callable[[], bool]) -> None:
        unit, chunks = self._catalog.unit_of(piece), list(self._catalog.chunks_from(piece))
        failures: list[int] = []

        def add(chunk: int) -> None:
            if failures or not self._placer.has_room(unit):  # the job may need the memory
                return
            is_missing = not self._is_here(piece, chunk) and is_wanted()
            if is_missing and (status := self._keep_one(chunk)) != Status.OK:
                failures.append(status)
            self._copies.move_inside(chunk)

        try:
            if copy := self._copies.open_or_link(piece):
                os.close(copy.descriptor)
            # The first node to ask for a chunk reads it from the source, so each has its own order.
            random.shuffle(chunks)
            for _ in range(2):  # a chunk that was here may turn out to be damaged
                missing = (
                    c for c in chunks if not self._is_here(piece, c) or self._copies.has_own_file(c)
                )
                workers.map(add, sorted(missing, key=self._copies.has_own_file, reverse=True))
        except TierFailedError as failure:
            self._placer.drop(unit, failed_tier=failure.tier)
        if failures and self._placer.has_room(unit):
            raise TransferError(failures[0])

    def _is_here(self, whole: int, chunk: int) -> bool:
        return self._copies.is_ready(whole) or self._copies.is_ready(chunk)

    def _keep_one(self, piece: int) -> int:
        return self._keep(piece).discard()
