"""Brings the copies that a node already has into the pool."""

import numpy as np

from milkweed.catalog import Catalog
from milkweed.pool import BATCH, Placer

CLAIM_SECONDS = 10.0


def adopt_copies(catalog: Catalog, placer: Placer) -> tuple[list[int], list[int]]:
    """Set room aside for the units that have copies here; return the whole ones, and the others.

    What the limits no longer leave room for is deleted.
    """
    tiers = placer.copies.tiers_at_hand()
    for piece in catalog.huge_files:
        if tiers[piece] and placer.reserve_spare(catalog.unit_of(piece), int(tiers[piece]) - 1):
            placer.keep_whole(piece)
    for chunk in placer.copies.chunks_inside().tolist():
        tiers[chunk] = tiers[chunk] or placer.has_room(catalog.unit_of(chunk))
    tiers[~catalog.pooled[catalog.pieces["unit"]]] = 0
    present = np.flatnonzero(tiers)
    units, firsts, counts = np.unique(
        catalog.pieces["unit"][present], return_index=True, return_counts=True
    )
    is_whole = counts == catalog.units["count"][units]
    was_pinned = catalog.pins[units] != 0
    whole: list[int] = []
    partial: list[int] = []
    for index in np.lexsort((~is_whole, ~was_pinned)).tolist():
        unit, piece = int(units[index]), int(present[firsts[index]])
        if placer.reserve_spare(unit, int(tiers[piece]) - 1):
            (whole if is_whole[index] else partial).append(unit)
    placer.restore_pins()
    placer.copies.fit_reservations()
    return whole, partial


def claim_units(units: list[int], placer: Placer) -> None:
    """Ask to pin them. Where another node is first, it hears that it can fetch from here."""
    for start in range(0, len(units), BATCH):
        placer.locate(units[start : start + BATCH], CLAIM_SECONDS)
    placer.flush(CLAIM_SECONDS)
