"""Whether a catalog that another node has scanned is true of the files that this node sees.

A path may lead to a different disk on each node. That can begin at a dataset's root, or where either
node has something mounted, so a few files are compared below each such place.
"""

import os
import stat
from collections.abc import Sequence

import numpy as np

from milkweed.abi.layout import NO_ENTRY, VIRTUAL_DEVICE, Flag
from milkweed.abi.settings import Dataset
from milkweed.catalog.mapped import Catalog
from milkweed.sources.combined import Sources
from milkweed.sources.folder import known_as

SAMPLES = 3
SECOND = 1_000_000_000
OWN_INODE_NUMBERS = ("fuse", "cifs", "smb")  # types whose clients may make their numbers up


def sees_the_same_files(catalog: Catalog, datasets: Sequence[Dataset], sources: Sources) -> bool:
    import psutil

    types = {os.fsencode(m.mountpoint): m.fstype for m in psutil.disk_partitions(all=True)}

    def agrees(entry: int) -> bool:
        listed = catalog.identity_of(entry)
        now = sources.identify_again(listed)
        if now is None or stat.S_IFMT(now.mode) != stat.S_IFMT(listed.mode):
            return False
        if now.ino == listed.ino:
            return catalog.is_directory(entry) or (now.size, now.ctime) == (
                listed.size,
                listed.ctime,
            )
        # With no inode to go by, only a time to the nanosecond can tell two files apart.
        above = [point for point in types if listed.path.startswith(point.rstrip(b"/") + b"/")]
        may_renumber = types.get(max(above, key=len, default=b""), "").startswith(OWN_INODE_NUMBERS)
        is_alike = (now.size, now.ctime) == (listed.size, listed.ctime)
        return may_renumber and is_alike and listed.ctime % SECOND != 0

    paths = [*(os.path.realpath(os.fsencode(dataset.path)) for dataset in datasets), *types]
    # One sample that agrees settles a place, since the job may have changed others already.
    return all(
        any(map(agrees, samples))
        for top in {*(catalog.find(path)[0] for path in paths), *_tops_of_devices(catalog)}
        if top != NO_ENTRY and (samples := _samples_below(catalog, top))
    )


def _tops_of_devices(catalog: Catalog) -> list[int]:
    entries = catalog.entries
    served = np.flatnonzero(entries["flags"] & (Flag.KNOWN | Flag.BRIDGE) == Flag.KNOWN)
    tops: list[int] = served[np.unique(entries["device"][served], return_index=True)[1]].tolist()
    return tops


def _samples_below(catalog: Catalog, top: int) -> list[int]:
    """Files of one file system, from the first level that has any; or else the directory itself."""
    entries, level = catalog.entries, range(top, top + 1)
    if entries["flags"][top] & (Flag.KNOWN | Flag.BRIDGE) != Flag.KNOWN:
        return []
    devices = [entries["device"][top], VIRTUAL_DEVICE]
    while level:
        rows = entries[level.start : level.stop]
        files = np.flatnonzero(known_as(rows, stat.S_IFREG) & np.isin(rows["device"], devices))
        if len(files):
            return [level.start + int(file) for file in files[:: len(files) // SAMPLES + 1]]
        level = catalog.children(level)
    # A virtual directory is made on each node, and so is another on each.
    is_real = (
        VIRTUAL_DEVICE not in entries["device"][[top, *catalog.children(range(top, top + 1))[:1]]]
    )
    return [top] if is_real and catalog.is_directory(top) else []
