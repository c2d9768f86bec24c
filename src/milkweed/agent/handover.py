"""A node that leaves gives what only it has to the pool's other jobs, where there is room."""

import os
from collections import defaultdict
from contextlib import suppress
from functools import partial

import numpy as np

from milkweed.abi.transfer_errors import TransferError
from milkweed.catalog import Catalog
from milkweed.pool import BATCH, PeerLostError, Peers, Placer
from milkweed.pool.messages import TakeOver
from milkweed.reading import SourceReader
from milkweed.store import Copies, TierFailedError

LOCATING_SECONDS = 5.0
UNITS_A_CALL = 8


def hand_over(catalog: Catalog, placer: Placer, copies: Copies, peers: Peers) -> None:
    """Gives this node's units to other nodes. It is leaving, so asking for one places it elsewhere."""
    pieces = np.union1d(
        np.flatnonzero(catalog.copy_tiers != 0), copies.chunks_inside(range(len(catalog.pieces)))
    )
    units = np.unique(catalog.pieces["unit"][pieces])
    units = units[catalog.pooled[units]]

    def call(order: tuple[int, list[int]]) -> None:
        with suppress(PeerLostError, OSError):
            peers.call(order[0], TakeOver(peers.me, order[1]))

    for start in range(0, len(units), BATCH):
        batch = units[start : start + BATCH].tolist()
        keys: defaultdict[int, list[int]] = defaultdict(list)
        for unit, holder in zip(batch, placer.locate(batch, LOCATING_SECONDS), strict=True):
            if holder:
                keys[holder].append(int(catalog.units["key"][unit]))
        orders = [
            (holder, theirs[at : at + UNITS_A_CALL])
            for holder, theirs in keys.items()
            for at in range(0, len(theirs), UNITS_A_CALL)
        ]
        peers.at_once(call, orders)


def take_over(
    asked: TakeOver, catalog: Catalog, placer: Placer, copies: Copies, source: SourceReader
) -> None:
    """Fetches a leaving node's copies. The source is not read: nobody has asked for the rest."""
    for unit in map(catalog.unit_with_key, asked.keys):
        if unit is None or not placer.is_holder(unit):
            continue
        try:
            for piece in catalog.pieces_of(unit):
                if not copies.has(piece) and not catalog.has_changed(piece):
                    with suppress(TransferError):
                        write = partial(source.read_spare, asked.sender, piece)
                        if copy := copies.fill(piece, write):
                            os.close(copy.descriptor)
        except TierFailedError as failure:
            placer.drop(unit, failed_tier=failure.tier)
