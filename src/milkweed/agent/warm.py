"""Brings the copies that a node already has into the pool."""

from collections import defaultdict
from contextlib import suppress

import numpy as np

from milkweed.catalog.mapped import Catalog
from milkweed.layout import LASTING, NOBODY, Place
from milkweed.pool.messages import HasCopies
from milkweed.pool.peers import PeerLostError, Peers
from milkweed.pool.placer import BATCH, Placer
from milkweed.store.copies import Copies
from milkweed.store.recovery import Lenders

CLAIM_SECONDS = 10.0


def adopt(
    catalog: Catalog, copies: Copies, lenders: Lenders, placer: Placer
) -> tuple[list[int], list[int]]:
    """Set room aside for the units that have copies here; return the whole ones, and the others.

    What the limits no longer leave room for is deleted.
    """
    lenders.look()
    present = np.flatnonzero((catalog.places != 0) | (lenders.by_piece != 0))
    units, firsts, counts = np.unique(
        catalog.pieces["unit"][present], return_index=True, return_counts=True
    )
    is_whole = counts == catalog.units["count"][units]
    was_pinned = catalog.holders[units] == placer.placement.me + 1
    room = placer.placement.room
    whole: list[int] = []
    partial: list[int] = []
    with placer.deciding():
        for index in np.lexsort((~is_whole, ~was_pinned)).tolist():
            unit, piece = int(units[index]), int(present[firsts[index]])
            tier = copies.tier_of(piece)
            if not room.keep_spare(unit, lenders.tier_of(piece) if tier is None else tier):
                continue
            if not catalog.pooled[unit]:
                room.keep_lasting(unit)
            else:
                (whole if is_whole[index] else partial).append(unit)
        for unit in np.flatnonzero(catalog.holders == placer.placement.me + 1).tolist():
            placer.placement.restore(unit)
    tiers = np.frombuffer(room.table, np.uint8)[catalog.pieces["unit"]]
    misplaced = catalog.places % Place.UNVERIFIED != tiers % LASTING
    for piece in np.flatnonzero((catalog.places != 0) & misplaced).tolist():
        copies.delete(piece)
    for piece in lenders.from_idle_slots().tolist():
        tier = room.tier_of(catalog.unit_of(piece))
        if tier is not None and copies.tier_of(piece) is None:
            lenders.borrow(piece, tier)
    for shelf in copies.shelves:
        shelf.count_idle_slots()
        shelf.reserve(0)
    return whole, partial


def claim(units: list[int], catalog: Catalog, placer: Placer, peers: Peers) -> None:
    """Ask to pin them. Where another node is first, it can fetch from here what it lacks."""
    elsewhere: defaultdict[int, list[int]] = defaultdict(list)
    for start in range(0, len(units), BATCH):
        batch = units[start : start + BATCH]
        for unit, holder in zip(batch, placer.locate(batch, CLAIM_SECONDS), strict=True):
            if holder is not None and holder not in (peers.me, NOBODY):
                elsewhere[holder].append(unit)
    for holder, theirs in elsewhere.items():
        with suppress(PeerLostError):
            peers.call(holder, HasCopies(catalog.id, peers.me, theirs))
    placer.flush(CLAIM_SECONDS)
