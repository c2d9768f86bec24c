"""Fills the pool ahead of any reader, and leaves huge files ready to map where there is room."""

import os
import threading
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from milkweed.abi.transfer_errors import TransferError
from milkweed.agent.cache import Cache
from milkweed.agent.joining import Joining
from milkweed.pool import BATCH, NOBODY, Milestone
from milkweed.reading import Backlog

PLACING_SECONDS = 30.0  # Staging waits this long for a batch of units to be placed.


@dataclass
class Progress:
    """This node's share, in bytes."""

    total: int = 0
    done: int = 0
    failed: int = 0
    without_room: int = 0
    not_public: int = 0  # copies, which were deleted from the public tier again
    finished: bool = False


def stage(cache: Cache, joining: Joining, progress: Progress) -> None:
    joining.await_nodes(patiently=True)  # their room is what staging is about
    joining.membership.await_milestone(Milestone.LISTED, None)
    catalog = cache.catalog
    wholes = _worth_keeping_whole(cache)
    # Where no choice has to be made, chunks need not be moved inside later.
    if catalog.pooled_cost <= joining.membership.me.capacity:
        wholes = list(filter(cache.placer.keep_whole, wholes))
    mine = cache.placer.our_part_of(np.flatnonzero(catalog.pooled != 0).tolist())
    for start in range(0, len(mine), BATCH):
        units = mine[start : start + BATCH]
        for unit, holder in zip(units, cache.placer.locate(units, PLACING_SECONDS), strict=True):
            if holder in (None, NOBODY):
                progress.without_room += sum(map(catalog.size_of, catalog.pieces_of(unit)))
    joining.reach(Milestone.STAGED)
    joining.membership.await_milestone(Milestone.STAGED, None)

    wholes = list(filter(cache.placer.keep_whole, wholes))  # in the room that the pool has left
    _fill_pinned(cache, progress)
    for piece in wholes:
        with suppress(TransferError, OSError):  # its chunks are in the pool all the same
            if copy := cache.whole_copies.wait_for(piece):
                os.close(copy.descriptor)
    try:
        progress.not_public = cache.copies.open_to_all()
    except OSError:
        progress.failed = progress.total
    progress.finished = True


def _worth_keeping_whole(cache: Cache) -> list[int]:
    """Returns the huge files to keep whole: weights first, and no format that is only streamed."""
    are_weights = {piece: cache.weights.by_name(piece) for piece in cache.catalog.huge_files}
    wanted = [piece for piece, is_weights in are_weights.items() if is_weights is not False]
    return sorted(
        filter(cache.catalog.is_cacheable, wanted), key=lambda piece: not are_weights[piece]
    )


def _fill_pinned(cache: Cache, progress: Progress) -> None:
    catalog = cache.catalog
    pinned = [catalog.pieces_of(unit) for unit in cache.placer.pinned_units()]
    progress.total = sum(catalog.size_of(piece) for pieces in pinned for piece in pieces)
    left, counted = sum(map(len, pinned)), threading.Condition()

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
            cache.prefetch.fill(pieces)
        finally:
            for piece in pieces:
                count(piece)

    backlog = Backlog(cache.throttle, fill)
    for pieces in pinned:
        backlog.add(pieces)
    with counted:
        counted.wait_for(lambda: not left)
