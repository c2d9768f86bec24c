"""Fills the pool ahead of any reader."""

import threading
from dataclasses import dataclass

import numpy as np

from milkweed.agent.cache import Cache
from milkweed.agent.prefetch import Backlog
from milkweed.layout import NOBODY
from milkweed.pool.barrier import Barrier
from milkweed.pool.messages import Milestone
from milkweed.pool.placer import BATCH

PLACING_SECONDS = 30.0


@dataclass
class Progress:
    """This node's share, in bytes."""

    total: int = 0
    done: int = 0
    failed: int = 0
    homeless: int = 0
    finished: bool = False


def stage(cache: Cache, barrier: Barrier, progress: Progress) -> None:
    catalog, peers = cache.catalog, cache.peers
    mine = np.flatnonzero(catalog.pooled)[peers.me :: peers.count].tolist()
    for start in range(0, len(mine), BATCH):
        units = mine[start : start + BATCH]
        for unit, holder in zip(units, cache.placer.locate(units, PLACING_SECONDS), strict=True):
            if holder in (None, NOBODY):
                progress.homeless += sum(map(catalog.size_of, catalog.pieces_of(unit)))
    barrier.wait(peers, Milestone.PLACED)

    with cache.placer.deciding():
        runs = [catalog.pieces_of(unit) for unit in sorted(cache.placer.placement.pinned)]
    progress.total = sum(catalog.size_of(piece) for run in runs for piece in run)
    left, counted = sum(map(len, runs)), threading.Condition()

    def count(piece: int) -> None:
        nonlocal left
        # A reader may be filling it just now.
        with cache.copies.locked(piece), counted:
            if cache.copies.is_ready(piece):
                progress.done += catalog.size_of(piece)
            else:
                progress.failed += catalog.size_of(piece)
            left -= 1
            if not left:
                counted.notify()

    def fill(pieces: range) -> None:
        try:
            cache.fills.ahead_of_need(pieces)
        finally:
            for piece in pieces:
                count(piece)

    backlog = Backlog(cache.supply.throttle, fill)
    for run in runs:
        backlog.add(run)
    with counted:
        counted.wait_for(lambda: not left)
    progress.finished = True
