"""Writes a tree as a survey: the form in which listings travel, and are kept."""

import io
import os
import stat
from collections import deque
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from milkweed.abi import pump
from milkweed.abi.layout import (
    CATALOG_FORMAT,
    COARSE_TICK_MS,
    FINE_TICK_MS,
    LARGEST_SECRET,
    TAG_SHIFT,
    VIRTUAL_DEVICE,
    Flag,
    SurveyHeader,
)
from milkweed.catalog.survey import HEADER, Survey, checksum_of_survey, view_of
from milkweed.catalog.units import cut
from milkweed.errors import CannotCacheError
from milkweed.sources.folder import ENTRY, Entries, Folder, known_as
from milkweed.sources.tree import SECOND, Tree

MAX_NAMES = 1 << 32
MILLISECOND = SECOND // 1000

Orders = dict[int, NDArray[np.int64]]  # each `Folder.order`, by the folder's first entry


def make_survey(tree: Tree, largest_tier: int) -> Survey:
    """Empties the tree as it goes, so that memory holds the entries only once."""
    tree.gather_loose()
    file = io.BytesIO()
    file.write(bytes(HEADER))
    names, directories, orders = _write_entries(tree, file)
    entries = np.frombuffer(file.getbuffer(), ENTRY, offset=HEADER)
    for index, first_child, flag in directories:
        entries["link"][index] = first_child
        entries["flags"][index] |= flag.value
    header, units, pieces = _cut_into_units(entries, names, orders, tree.started_ns, largest_tier)
    del entries  # the file cannot grow while an array lies in it
    for part in (units.data, pieces.data, names):
        file.write(part)
    content = file.getbuffer()
    content[:HEADER] = bytes(header)
    pump.give_units_keys(view_of(content))
    header.checksum = checksum_of_survey(content)
    content[:HEADER] = bytes(header)
    return Survey(content, is_ours=True)


def _write_entries(
    # Returns the survey. It empties the tree as it goes, so that memory holds the entries only once.
    tree: Tree,
    file: BinaryIO,
) -> tuple[bytearray, list[tuple[int, int, Flag]], Orders]:
    """Writes the entries breadth first, so that each level of any subtree is one run of them."""
    root = np.zeros(1, ENTRY)
    root["mode"], root["flags"] = stat.S_IFDIR, Flag.KNOWN | Flag.PARTLY_LISTED
    file.write(root.data)
    names, count, directories = bytearray(1), 1, []
    orders: Orders = {}
    waiting = deque([(b"/", 0)])
    while waiting:
        path, parent = waiting.popleft()
        if not (taken := tree.take(path)):
            continue
        folder, flag = taken
        directories.append((parent, count, flag))
        for index in np.flatnonzero(known_as(folder.entries, stat.S_IFDIR)).tolist():
            waiting.append((os.path.join(path, folder.name(index)), count + index))
        text = _with_targets(folder)
        if len(names) + len(text) >= MAX_NAMES:
            raise CannotCacheError("the dataset's names take over 4 GiB; try --include")
        folder.entries["name_at"] += len(names)
        folder.entries["parent"] = parent
        file.write(folder.entries.data)
        names += text
        if folder.order is not None:
            orders[count] = folder.order
        count += len(folder.entries)
    return names, directories, orders


def _with_targets(folder: Folder) -> bytes:
    if not folder.targets:
        return folder.names
    texts = [name + b"\0" for name in folder.all_names()]
    for index, target in folder.targets.items():
        texts[index] += target + b"\0"
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    folder.entries["name_at"] = np.cumsum(lengths) - lengths
    return b"".join(texts)


def _cut_into_units(
    entries: Entries,
    names: bytearray,
    orders: Orders,
    scanned_ns: int,
    largest_tier: int,
) -> tuple[SurveyHeader, NDArray[Any], NDArray[Any]]:
    text = np.frombuffer(names, np.uint8).ctypes.data
    pump.hash_entries(entries.ctypes.data, len(entries), text)
    _forget_shared_tags(entries)
    _join_hard_links(entries)
    flags, ctimes = entries["flags"], entries["ctime"]
    ticks = np.where(ctimes % SECOND == 0, COARSE_TICK_MS, FINE_TICK_MS) * MILLISECOND
    flags[ctimes > scanned_ns - ticks] |= Flag.FRESH.value

    owners = known_as(entries, stat.S_IFREG) & (flags & Flag.HARD_LINK == 0)
    files = np.flatnonzero(owners).astype(np.uint32)
    pump.sort_by_name(entries.ctypes.data, text, files.ctypes.data, len(files))
    groups = entries["parent"].astype(np.int64)
    if orders:
        order = np.zeros(len(entries), np.int64)
        for first, its in orders.items():
            order[first : first + len(its)] = its
        files = files[np.argsort(order[files], kind="stable")]
        groups = np.where(order, -(order >> 32), groups)
    # What is not to be copied must not share a unit with what is, or prefetch would read it.
    is_secret = (entries["mode"] & (stat.S_IRGRP | stat.S_IROTH) == 0) & (
        entries["size"] < LARGEST_SECRET
    )
    apart = flags & Flag.UNCACHED | (is_secret & (entries["device"] != VIRTUAL_DEVICE))
    files = files[np.argsort(apart[files], kind="stable")]
    sizes = entries["size"][files]
    is_virtual = entries["device"][files] == VIRTUAL_DEVICE  # as in native/pump/identity.c
    hashes = np.where(is_virtual, entries["ino"][files] >> 1, entries["hash"][files])
    groups = groups[files] << 8 | apart[files]
    pieces, units, first_pieces, chunked = cut(sizes, groups, hashes, largest_tier)
    pieces["entry"] = files[pieces["entry"]]
    entries["link"][files] = first_pieces
    flags[files[chunked]] |= Flag.HUGE.value
    header = SurveyHeader(
        version=CATALOG_FORMAT,
        entry_count=len(entries),
        unit_count=len(units),
        piece_count=len(pieces),
        names_size=len(names),
        scanned_at=scanned_ns,
    )
    return header, units, pieces


def _forget_shared_tags(entries: Entries) -> None:
    """Leaves out files that share a tag. At 50 million files, one scan in 200 has a pair."""
    tags = entries["hash"] >> TAG_SHIFT
    in_order = np.sort(tags)
    for tag in in_order[1:][in_order[1:] == in_order[:-1]]:
        entries["flags"][tags == tag] &= Flag.DOT.value


def _join_hard_links(entries: Entries) -> None:
    """Points hard links at the name with the lowest hash, so that every job picks the same owner."""
    linked = np.flatnonzero((entries["nlink"] > 1) & known_as(entries, stat.S_IFREG))
    identity = [entries[field][linked] for field in ("ctime", "size", "ino", "device")]
    order = np.lexsort((entries["hash"][linked], *identity))
    linked = linked[order]
    is_first = np.zeros(len(linked), bool)
    is_first[:1] = True
    for column in identity:
        is_first[1:] |= np.diff(column[order]) != 0
    owners = linked[is_first][np.cumsum(is_first) - 1]
    entries["link"][linked[~is_first]] = owners[~is_first]
    entries["flags"][linked[~is_first]] |= Flag.HARD_LINK.value
