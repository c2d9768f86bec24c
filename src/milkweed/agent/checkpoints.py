"""Weights that the job has written itself, and that all its nodes then load.

Such a file is in no catalog, so the pool cannot place it. Instead the job's nodes divide its chunks
by a hash. Each reads its own from the source, once, and hands them to whoever asks.

Invariants:
- A copy is of one version, which every read of the source is checked against. No node begins one
  before that version has lasted for a tick of the source's clock, so a later write gives another;
  nor before it has flushed the file, so that this holds for a write through a mapping too.
- A node that is asked for a chunk asks nobody in turn, nor waits for a thread that does.
"""

import logging
import os
import random
import stat
import threading
import time
import zlib
from collections.abc import Sequence
from functools import partial

from milkweed.abi import pump
from milkweed.abi.layout import CHUNK_SIZE, KEY_SHIFT, LEAST_CHECKPOINT, Counter
from milkweed.abi.settings import Settings
from milkweed.abi.transfer_errors import TransferError
from milkweed.agent.reading import SourceReader
from milkweed.base.threads import KeyedLock, Workers
from milkweed.catalog import (
    COARSE_TICK,
    FINE_TICK,
    HEAD_SIZE,
    Catalog,
    cost_of,
    is_weights_by_content,
    is_weights_by_name,
)
from milkweed.pool import PeerLostError, Peers, Placer
from milkweed.pool.messages import CheckpointChunk, GetCheckpointChunk
from milkweed.sources import Filter, Identity
from milkweed.sources.combined import Sources
from milkweed.store import CheckpointCopy, OpenTier

AT_ONCE = 12  # chunks
MOST_KEPT = 1024
SECOND = 10**9
log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        sources: Sources,
        tiers: Sequence[OpenTier],
        placer: Placer,
        peers: Peers,
        source: SourceReader,
    ) -> None:
        self._settings, self._catalog, self._sources = settings, catalog, sources
        self._tiers, self._placer, self._peers, self._source = tiers, placer, peers, source
        self._kept: dict[bytes, tuple[CheckpointCopy, int]] = {}  # with their tiers; oldest first
        self._verdicts: dict[Identity, bool] = {}
        self._flushed: set[Identity] = set()
        self._loading: list[bytes] = []  # paths, once for each program that waits
        self._lock, self._one_loader = threading.Lock(), KeyedLock()
        self._workers = Workers(AT_ONCE)

    def load(self, path: bytes) -> int | None:
        """For a program that has opened the file. Returns the tier that has its copy."""
        if not self._placer.has_peers or not (file := self._identify(path)):
            return None
        self._loading.append(path)
        try:
            with self._one_loader(path):
                if not self._is_worth_a_copy(file) or not (kept := self._copy_of(file)):
                    return None
                self._gather(kept[0])
                return kept[1]
        except (TransferError, OSError) as error:
            log.info("no copy of the checkpoint %r: %r", path, error)
            self._forget(path)
            return None
        finally:
            self._loading.remove(path)

    def answer(self, asked: GetCheckpointChunk) -> CheckpointChunk | None:
        file = self._identify(asked.path)
        if not file or (file.size, file.mtime, file.ctime) != asked.version:
            return None
        is_another = asked.ino and self._shared_ino(file) not in (0, asked.ino)
        try:
            if is_another or not (kept := self._copy_of(file)) or asked.chunk not in kept[0].chunks:
                return None
            kept[0].fill(asked.chunk, partial(self._from_source, kept[0], asked.chunk))
            content, checksum = kept[0].read(asked.chunk)
        except (TransferError, OSError):
            return None
        self._catalog.count(Counter.BYTES_TO_PEERS, len(content))
        return CheckpointChunk(content, checksum)

    def delete_all(self) -> None:
        for path in list(self._kept):
            self._forget(path)

    # Which files

    def _identify(self, path: bytes) -> Identity | None:
        chosen = Filter(self._settings.include, self._settings.exclude)
        for dataset in self._settings.datasets:
            root = os.path.realpath(os.fsencode(dataset.path))
            is_inside = path == root or (
                path.startswith(root + b"/") and chosen.admits(path[len(root) + 1 :])
            )
            if is_inside and not dataset.is_virtual and path == os.path.normpath(path):
                file = self._sources.of(path).identify(path)
                is_large = file and stat.S_ISREG(file.mode) and file.size >= LEAST_CHECKPOINT
                return file if is_large else None
        return None

    def _is_worth_a_copy(self, file: Identity) -> bool:
        if (verdict := self._verdicts.get(file)) is None:
            if (verdict := is_weights_by_name(file.path)) is None:
                with open(pump.checked(pump.create_nameless()), "rb", buffering=0) as head:
                    self._source.read_file(file, 0, HEAD_SIZE, head.fileno(), 0)
                    verdict = is_weights_by_content(head.read())
            if verdict:  # the source's clock is not ours, so the whole tick must pass
                time.sleep((FINE_TICK if file.ctime % SECOND else COARSE_TICK) / SECOND)
            if len(self._verdicts) >= MOST_KEPT:
                self._verdicts.clear()
            self._verdicts[file] = verdict
        return verdict

    def _flush(self, file: Identity) -> None:
        """A write to a mapped page changes the file's times only if the page was clean."""
        if file not in self._flushed:
            with open(os.open(file.path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as source:
                os.fdatasync(source)
            if len(self._flushed) >= MOST_KEPT:
                self._flushed.clear()
            self._flushed.add(file)

    def _shared_ino(self, file: Identity) -> int:
        return 0 if self._catalog.view.session.contents.inodes_differ else file.ino

    # Room

    def _copy_of(self, file: Identity) -> tuple[CheckpointCopy, int] | None:
        """An empty one, if need be, for which older ones give way unless a program awaits them."""
        self._flush(file)
        cost = int(cost_of(file.size))
        with self._lock:
            if (kept := self._kept.get(file.path)) and kept[0].file == file:
                return kept
            self._delete(file.path)
            could_fit = any(cost <= each.limit for each in self._tiers)
            while len(self._kept) >= MOST_KEPT or (tier := self._placer.lend(cost)) is None:
                oldest = next((path for path in self._kept if path not in self._loading), None)
                if not oldest or not could_fit:
                    self._catalog.view.session.contents.lacked_room_for = file.size
                    return None
                self._delete(oldest)
            try:
                self._kept[file.path] = kept = CheckpointCopy(file, self._tiers[tier]), tier
            except OSError:
                self._placer.take_back(tier, cost)
                raise
            return kept

    def _forget(self, path: bytes) -> None:
        with self._lock:
            self._delete(path)

    def _delete(self, path: bytes) -> None:
        if kept := self._kept.pop(path, None):
            kept[0].delete()
            self._placer.take_back(kept[1], kept[0].cost)

    # Content

    def _gather(self, copy: CheckpointCopy) -> None:
        missing = [chunk for chunk in copy.chunks if not copy.has(chunk)]
        random.shuffle(missing)
        name = zlib.crc32(copy.file.path)
        nodes = self._placer.divide((name + chunk) << KEY_SHIFT for chunk in missing)
        failures: list[Exception] = []

        def add(order: tuple[int, int]) -> None:
            chunk, node = order
            if failures:
                return
            content = None if node == self._peers.me else self._ask(node, copy, chunk)
            write = partial(self._from_source, copy, chunk)
            try:
                copy.fill(chunk, partial(_write, content) if content else write)
            except (TransferError, OSError) as error:
                failures.append(error)

        self._workers.map(add, zip(missing, nodes, strict=True))
        if failures:
            raise failures[0]
        copy.publish()

    def _ask(self, node: int, copy: CheckpointCopy, chunk: int) -> CheckpointChunk | None:
        file = copy.file
        version = file.size, file.mtime, file.ctime
        try:
            answer = self._peers.call(
                node, GetCheckpointChunk(file.path, version, self._shared_ino(file), chunk)
            )
        except PeerLostError:
            return None
        if not isinstance(answer, CheckpointChunk) or len(answer.content) != copy.size_of(chunk):
            return None
        self._catalog.count(Counter.BYTES_FROM_PEERS, len(answer.content))
        is_sound = pump.checksum_of(answer.content, len(answer.content)) == answer.checksum
        return answer if is_sound else None

    def _from_source(self, copy: CheckpointCopy, chunk: int, to: int, at: int) -> int:
        return self._source.read_file(copy.file, chunk * CHUNK_SIZE, copy.size_of(chunk), to, at)


def _write(chunk: CheckpointChunk, to: int, at: int) -> int:
    with open(to, "wb", closefd=False) as file:
        file.seek(at)
        file.write(chunk.content)
    return chunk.checksum
