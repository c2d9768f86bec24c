"""Gets the indexes of a dataset's archives: those that are kept, and the rest from all of the job's
nodes, each of which takes the next archive when it is free."""

import os
import queue
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from dataclasses import dataclass

import msgspec

from milkweed.abi.layout import CHUNK_SIZE
from milkweed.abi.transfer_errors import TransferError
from milkweed.base.threads import Workers, start_thread
from milkweed.sources.archive.files import ArchiveError, as_failure, tag_of
from milkweed.sources.archive.index import Index, KeptIndexes
from milkweed.sources.archive.indexer import Indexer, Receiver
from milkweed.sources.archive.split import JoinedFiles
from milkweed.sources.archive.spool import Spool
from milkweed.sources.interface import File
from milkweed.sources.tree import Helper, Tree

LOOK_SECONDS = 0.1
LOADERS = 16


class _Keep(msgspec.Struct, array_like=True, tag=True):
    tag: bytes
    start: int
    content: bytes


class _MakeIndex(msgspec.Struct, array_like=True, tag=True):
    """An order that is sent again and again, until all of the index has come."""

    name: bytes  # which need not be UTF-8
    rest_of_file: tuple[int, int, str, str]
    received: int


class _Progress(msgspec.Struct, array_like=True):
    done: int  # of the archive's bytes
    size: int = 0  # of the index, once there is one
    part: bytes = b""


@dataclass(frozen=True)
class _RemoteReceiver:
    helper: Helper
    prefix: bytes
    tag: bytes

    def __call__(self, start: int, content: bytes) -> bool:
        order = msgspec.msgpack.encode(_Keep(self.tag, start, content))
        return bool(self.helper(self.prefix + order))


class SharedIndexing:
    def __init__(self, files: JoinedFiles, kept: KeptIndexes, spool: Spool, prefix: bytes) -> None:
        """Orders that begin with `prefix` come to the other node's `help`."""
        self._files, self._kept, self._spool, self._prefix = files, kept, spool, prefix
        self._jobs: dict[File, tuple[Indexer, Future[bytes]]] = {}
        self._workers = Workers(1)
        self.why_not_kept: str | None = None

    def indexes(self, files: Sequence[File], tree: Tree) -> list[Index]:
        """Returns an index for each file. Raises CannotCacheError."""
        with closing(Workers(LOADERS)) as loaders:
            found = dict(zip(files, loaders.map(self._kept.load, files), strict=True))
        if missing := [file for file, index in found.items() if not index]:
            tree.await_helpers()
            found |= self._make_all(missing, tree)
        return [index for index in found.values() if index]

    def _make_all(self, files: list[File], tree: Tree) -> dict[File, Index]:
        waiting: queue.SimpleQueue[File | None] = queue.SimpleQueue()
        outcomes: queue.SimpleQueue[tuple[File, Index | Exception]] = queue.SimpleQueue()
        done, has_ended = dict.fromkeys(files, 0), threading.Event()
        # With few archives, only dealing them out can fill the other nodes.
        receivers = tree.helpers if len(files) <= len(tree.helpers()) else tuple

        def work(helper: Helper | None) -> None:
            def ask(order: _MakeIndex) -> _Progress | None:
                if not helper:
                    return self._make(order, receivers)
                answer = helper(self._prefix + msgspec.msgpack.encode(order))
                return msgspec.msgpack.decode(answer, type=_Progress) if answer else None

            while (file := waiting.get()) and not has_ended.is_set():
                try:
                    if not (index := _follow(file, ask, done)):
                        return waiting.put(file)  # another node will take it
                    outcomes.put((file, index))
                except Exception as error:
                    outcomes.put((file, error))

        for file in files:
            waiting.put(file)
        start_thread(work, None)
        made: dict[File, Index] = {}
        called: set[Helper] = set()
        total, summed_at = sum(file.size for file in files), -LOOK_SECONDS
        try:
            while len(made) < len(files):
                for helper in set(tree.helpers()) - called:
                    if len(called) + 1 < len(files):
                        called.add(helper)
                        start_thread(work, helper)
                # A sum after each archive would take quadratic time.
                if time.monotonic() - summed_at >= LOOK_SECONDS:
                    tree.archive_bytes, summed_at = (sum(done.values()), total), time.monotonic()
                with suppress(queue.Empty):
                    file, outcome = outcomes.get(timeout=LOOK_SECONDS)
                    if isinstance(outcome, ArchiveError | TransferError):
                        raise as_failure(file.name, outcome)
                    if isinstance(outcome, Exception):
                        raise outcome
                    made[file] = outcome
        finally:
            has_ended.set()
            tree.archive_bytes = None
            for _ in range(len(called) + 1):
                waiting.put(None)
        return made

    def help(self, encoded: bytes) -> bytes | None:
        """Returns the answer to an order, or None to have the other node try, and find the cause."""
        order = msgspec.msgpack.decode(encoded, type=_Keep | _MakeIndex)
        if isinstance(order, _Keep):
            return b"kept" if self._spool.add(order.tag, order.start, order.content) else None
        with suppress(ArchiveError, TransferError):
            return msgspec.msgpack.encode(self._make(order, tuple))
        return None

    def _make(self, order: _MakeIndex, helpers: Callable[[], Collection[Helper]]) -> _Progress:
        tag = tag_of(file := File(os.fsdecode(order.name), *order.rest_of_file))

        def keep_here(start: int, content: bytes) -> bool:
            return self._spool.add(tag, start, content)

        def receivers() -> list[Receiver]:
            return [keep_here, *(_RemoteReceiver(each, self._prefix, tag) for each in helpers())]

        if file not in self._jobs:
            indexer = Indexer(self._files, file, receivers)
            self._jobs[file] = indexer, self._workers.submit(self._run, file, indexer)
        indexer, job = self._jobs[file]
        if not wait([job], LOOK_SECONDS).done:
            return _Progress(indexer.done)
        encoded = job.result()
        if order.received + CHUNK_SIZE >= len(encoded):
            del self._jobs[file]
        return _Progress(file.size, len(encoded), encoded[order.received :][:CHUNK_SIZE])

    def _run(self, file: File, indexer: Indexer) -> bytes:
        index, seek_points = indexer.run()
        encoded = index.encode()
        self.why_not_kept = self._kept.save(file, encoded, seek_points) or self.why_not_kept
        return encoded


def _follow(
    file: File, ask: Callable[[_MakeIndex], _Progress | None], done: dict[File, int]
) -> Index | None:
    received = bytearray()
    while progress := ask(_MakeIndex(os.fsencode(file.name), file[1:], len(received))):
        done[file] = progress.done
        received += progress.part
        if progress.size and len(received) == progress.size:
            return Index.decode(bytes(received))
    return None
