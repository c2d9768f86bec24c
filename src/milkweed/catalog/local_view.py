"""Fits a catalog, which another node may have scanned, to the mounts of this one."""

import os
import stat

import numpy as np

from milkweed.catalog.mapped import Catalog
from milkweed.layout import BUCKET_DEVICE, Flag, Session
from milkweed.sources.folder import known_as

SAMPLES = 3


def _lstat(catalog: Catalog, entry: int) -> os.stat_result | None:
    try:
        return os.lstat(catalog.path_of(entry))
    except OSError:
        return None


def sees_the_same_files(catalog: Catalog) -> bool:
    """The dataset's path may be a different disk on each node. One sample that agrees settles it,
    since the job may have changed others already."""
    on_disk = catalog.entries["device"] != BUCKET_DEVICE
    files = np.flatnonzero(known_as(catalog.entries, stat.S_IFREG) & on_disk)
    for entry in files[:: len(files) // SAMPLES + 1].tolist():
        status, scanned = _lstat(catalog, entry), catalog.view.entries[entry]
        if status and (status.st_size, status.st_ctime_ns) == (scanned.size, scanned.ctime):
            return True
    return not len(files)


def describe_mounts(catalog: Catalog, session: Session) -> None:
    entries = catalog.entries
    flags = entries["flags"]
    on_disk = entries["device"] != BUCKET_DEVICE
    served = on_disk & (flags & (Flag.KNOWN | Flag.BRIDGE) == Flag.KNOWN)
    if not on_disk.all():
        mount_point = _lstat(catalog, int(entries["parent"][np.argmin(on_disk)]))
        session.devices[BUCKET_DEVICE] = mount_point.st_dev if mount_point else 0
    for device in np.flatnonzero(np.bincount(entries["device"][served])).tolist():
        for entry in np.flatnonzero(served & (entries["device"] == device))[:SAMPLES].tolist():
            if status := _lstat(catalog, entry):
                session.devices[device] = status.st_dev
                session.inodes_differ |= status.st_ino != catalog.view.entries[entry].ino
                break
    first = np.argmax((flags & Flag.LISTED != 0) | known_as(entries, stat.S_IFREG))
    session.landmark = int(first if flags[first] & Flag.LISTED else entries["parent"][first])
    if status := _lstat(catalog, session.landmark):
        session.landmark_dev, session.landmark_ino = status.st_dev, status.st_ino
