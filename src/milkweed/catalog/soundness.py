"""Checks a survey's numbers once, before the catalog takes them in. The shim then follows them
unchecked, inside other people's processes."""

import stat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milkweed.abi.layout import (
    CHUNK_SIZE,
    LONGEST_NAME,
    MAX_DEVICES,
    PATH_SIZE,
    VIRTUAL_DEVICE,
    Flag,
)
from milkweed.sources.folder import FILE_TYPE, Entries, known_as

Array = NDArray[Any]
ENTRIES_AT_ONCE = 1 << 16  # This many entries stay in the processor's cache.


def is_sound(entries: Entries, units: Array, pieces: Array, names: Array) -> bool:
    if not (len(entries) and len(names)) or names[-1] or entries["parent"][0]:
        return False
    if not stat.S_ISDIR(int(entries["mode"][0])):
        return False
    covered = 0
    for start in range(0, len(entries), ENTRIES_AT_ONCE):
        some = entries[start : start + ENTRIES_AT_ONCE]
        if not (_are_in_a_tree(entries, some, start) and _have_names(some, names)):
            return False
        if not (_lead_to_their_children(entries, some, start) and _have_targets(some, names)):
            return False
        if (count := _pieces_owned(some, start, pieces)) is None:
            return False
        covered += count
    return covered == len(pieces) and _tile(units, pieces)


def _are_in_a_tree(entries: Entries, some: Entries, start: int) -> bool:
    if (some["parent"] >= np.maximum(np.arange(start, start + len(some)), 1)).any():
        return False
    if not known_as(entries[np.unique(some["parent"])], stat.S_IFDIR).all():
        return False
    is_hard_link = some["flags"] & Flag.HARD_LINK != 0
    if (is_hard_link & ~known_as(some, stat.S_IFREG)).any():
        return False
    links = some["link"][is_hard_link]
    if (links >= len(entries)).any() or (some["device"] >= MAX_DEVICES).any():
        return False
    owners = entries[links]
    return bool((owners["mode"] & FILE_TYPE == stat.S_IFREG).all()) and bool(
        (owners["flags"] & (Flag.HARD_LINK | Flag.KNOWN) == Flag.KNOWN).all()
    )


def _lead_to_their_children(entries: Entries, some: Entries, start: int) -> bool:
    """Returns whether each listed directory's `link` is its first child."""
    listed = np.flatnonzero(some["flags"] & Flag.LISTED)
    firsts = some["link"][listed]
    if (some["mode"][listed] & FILE_TYPE != stat.S_IFDIR).any() or (firsts >= len(entries)).any():
        return False
    return bool(((entries["parent"][firsts] == start + listed) & (firsts > 0)).all())


def _have_targets(some: Entries, names: Array) -> bool:
    """Returns whether each link's target, or virtual file's version, ends within a path's length."""
    is_link = known_as(some, stat.S_IFLNK)
    has_text = is_link | (known_as(some, stat.S_IFREG) & (some["device"] == VIRTUAL_DEVICE))
    starts = (some["name_at"].astype(np.int64) + some["name_length"] + 1)[has_text]
    if not len(starts):
        return True
    low, high = int(starts.min()), int(starts.max())
    ends = low + np.flatnonzero(names[low : high + PATH_SIZE] == 0)
    if (nearest := np.searchsorted(ends, starts)).max() >= len(ends):
        return False
    lengths = ends[nearest] - starts
    return bool((lengths < PATH_SIZE).all() and lengths[is_link[has_text]].all())


def _have_names(some: Entries, names: Array) -> bool:
    ends = some["name_at"].astype(np.int64) + some["name_length"]
    is_link = some["mode"] & FILE_TYPE == stat.S_IFLNK
    fit = (some["name_length"] <= LONGEST_NAME).all() and (ends + is_link < len(names)).all()
    return bool(fit and not names[ends].any())


def _pieces_owned(some: Entries, start: int, pieces: Array) -> int | None:
    owns = known_as(some, stat.S_IFREG) & (some["flags"] & Flag.HARD_LINK == 0)
    is_chunked = some["flags"] & Flag.HUGE != 0
    sizes, firsts = some["size"][owns], some["link"][owns].astype(np.int64)
    if (is_chunked & ~owns).any() or (sizes >> 62).any():
        return None
    counts = 1 + is_chunked[owns] * -(-sizes.astype(np.int64) // CHUNK_SIZE)
    if (firsts + counts > len(pieces)).any() or counts.sum() > len(pieces):
        return None
    theirs = np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    owners = np.repeat(start + np.flatnonzero(owns), counts)
    return len(theirs) if (pieces["entry"][theirs] == owners).all() else None


def _tile(units: Array, pieces: Array) -> bool:
    if not units["count"].all():
        return False
    counts = units["count"].astype(np.int64)
    if counts.sum() != len(pieces) or (units["first"] != np.cumsum(counts) - counts).any():
        return False
    return bool((pieces["unit"] == np.repeat(np.arange(len(units), dtype=np.uint32), counts)).all())
