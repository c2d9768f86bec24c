"""Cuts files into pieces, and groups those into the units that placement deals in."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from milkweed.abi.layout import (
    BOOKKEEPING,
    CHUNK_SIZE,
    DISK_BLOCK,
    HUGE_FILE,
    SMALL_FILE,
    Piece,
    Unit,
)

PIECE, UNIT = np.dtype(Piece), np.dtype(Unit)

FILES_PER_UNIT = 128
TIER_THAT_CUTS_NO_OTHER_WAY = 512 << 20  # Files are cut alike for every tier of this size or more.


def cost_of(size: Any) -> Any:
    """Returns the room that a copy takes, for a number or for an array."""
    return (size + DISK_BLOCK - 1) // DISK_BLOCK * DISK_BLOCK + (size < SMALL_FILE) * BOOKKEEPING


class Cut(NamedTuple):
    pieces: NDArray[Any]  # `entry` is an index into the files given
    units: NDArray[Any]
    first_pieces: NDArray[np.int64]
    chunked: NDArray[np.bool_]


def cut(
    sizes: NDArray[Any], directories: NDArray[Any], hashes: NDArray[Any], largest_tier: int
) -> Cut:
    """Cuts files, sorted by directory and name. An archive's section counts as a directory."""
    sizes = sizes.astype(np.int64)
    chunked = sizes > min(HUGE_FILE, max(largest_tier, CHUNK_SIZE))
    counts = np.where(chunked, (sizes + CHUNK_SIZE - 1) // CHUNK_SIZE + 1, 1)
    first_pieces = np.cumsum(counts) - counts
    pieces = np.zeros(int(counts.sum()), PIECE)
    pieces["entry"] = np.repeat(np.arange(len(sizes), dtype=np.uint32), counts)

    piece_sizes = np.full(len(pieces), CHUNK_SIZE, np.int64)
    wholes = first_pieces + counts - 1
    piece_sizes[wholes] = sizes
    piece_sizes[wholes[chunked] - 1] = (sizes[chunked] - 1) % CHUNK_SIZE + 1

    starts = np.ones(len(pieces), bool)
    starts[first_pieces] = _starts_of_units(sizes, directories, hashes, largest_tier)
    pieces["unit"] = np.cumsum(starts) - 1
    firsts = np.flatnonzero(starts)
    units = np.zeros(len(firsts), UNIT)
    if len(units):
        units["first"], units["count"] = firsts, np.diff(firsts, append=len(pieces))
        units["cost"] = np.add.reduceat(cost_of(piece_sizes), firsts)
    return Cut(pieces, units, first_pieces, chunked)


def _usual_unit_sizes(
    sizes: NDArray[np.int64], is_first: NDArray[np.bool_], largest_tier: int
) -> NDArray[np.int32]:
    """Returns each file's unit size: large, for few messages, but small enough to pack well."""
    firsts = np.flatnonzero(is_first)
    totals = np.add.reduceat(np.where(sizes < SMALL_FILE, sizes, 0), firsts)
    usual = np.clip(totals >> 4, 1 << 20, 16 << 20).clip(max=max(largest_tier >> 5, DISK_BLOCK))
    powers = np.int32(1) << np.log2(usual).astype(np.int32)
    return np.repeat(powers, np.diff(firsts, append=len(sizes)))


def _starts_of_units(
    sizes: NDArray[np.int64], directories: NDArray[Any], hashes: NDArray[Any], largest_tier: int
) -> NDArray[np.bool_]:
    """Returns which files start a unit. A file's own hash decides whether it starts a unit, and only
    its directory sets the odds. So a file that is added or removed disturbs one unit, and jobs whose
    datasets overlap cut them alike."""
    starts = np.ones(len(sizes), bool)
    starts[1:] = directories[1:] != directories[:-1]
    unit_size = _usual_unit_sizes(sizes, starts, largest_tier)
    weights = np.maximum(cost_of(sizes), unit_size // FILES_PER_UNIT)
    alone = sizes >= SMALL_FILE
    starts |= alone | (hashes.astype(np.int64) & (unit_size - 1) < weights)
    starts[1:] |= alone[:-1]
    # Chance leaves some units long; those are cut again.
    before = np.cumsum(weights) - weights
    lap = (before - np.maximum.accumulate(np.where(starts, before, 0))) // (2 * unit_size)
    starts[1:] |= lap[1:] != lap[:-1]
    return starts
