"""Brings the copies that a node already has into the pool."""

from collections import defaultdict
from contextlib import suppress

import numpy as np

from milkweed.abi.layout import NOBODY
from milkweed.catalog import Catalog
from milkweed.pool import BATCH, PeerLostError, Peers, Placer
from milkweed.pool.messages import HasCopies

CLAIM_SECONDS = 10.0


def adopt_copies(catalog: Catalog, placer: Placer, me: int) -> tuple[list[int], list[int]]:
    """Set room aside for the units that have copies here; return the whole ones, and the others.

    What the limits no longer leave room for is deleted.
    """
    tiers = placer.copies.tiers_at_hand()
    present = np.flatnonzero(tiers)
    units, firsts, counts = np.unique(
        catalog.pieces["unit"][present], return_index=True, return_counts=True
    )
    is_whole = counts == catalog.units["count"][units]
    was_pinned = catalog.holders[units] == me + 1
    whole: list[int] = []
    partial: list[int] = []
    for index in np.lexsort((~is_whole, ~was_pinned)).tolist():
        unit, piece = int(units[index]), int(present[firsts[index]])
        if not placer.reserve_spare(unit, int(tiers[piece]) - 1):
            continue
        if not catalog.pooled[unit]:
            placer.pin_for_this_node(unit)
        else:
            (whole if is_whole[index] else partial).append(unit)
    placer.restore_pins()
    placer.copies.fit_reservations()
    return whole, partial


def claim_units(units: list[int], catalog: Catalog, placer: Placer, peers: Peers) -> None:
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
