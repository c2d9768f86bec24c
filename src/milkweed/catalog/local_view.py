"""Fits a catalog, which another node may have scanned, to the mounts of this one."""

import os
import stat
from contextlib import suppress

import numpy as np

from milkweed.abi import pump
from milkweed.abi.layout import VIRTUAL_DEVICE, Flag, Session
from milkweed.base.files import open_path
from milkweed.catalog.mapped import Catalog
from milkweed.errors import CannotCacheError
from milkweed.sources.folder import known_as

SAMPLES = 3


def _lstat(catalog: Catalog, entry: int) -> os.stat_result | None:
    try:
        return os.lstat(catalog.path_of(entry))
    except OSError:
        return None


def _may_renumber(path: bytes) -> bool:
    with suppress(OSError), open_path(path) as descriptor:
        return bool(pump.may_renumber_inodes(descriptor))
    return False


def hold_mounts(catalog: Catalog) -> None:
    """While the cache serves every read, an automounter would see the source idle and unmount it."""
    entries = catalog.entries
    is_real = known_as(entries, stat.S_IFDIR) | known_as(entries, stat.S_IFREG)
    is_real &= (entries["device"] != VIRTUAL_DEVICE) & (entries["flags"] & Flag.BRIDGE == 0)
    real = np.flatnonzero(is_real)
    for entry in real[np.unique(entries["device"][real], return_index=True)[1]].tolist():
        with suppress(OSError):
            # A directory, since NFS cannot quite delete a file that is open.
            directory = entry if catalog.is_directory(entry) else int(entries["parent"][entry])
            os.open(catalog.path_of(directory), os.O_PATH)  # until the agent ends


def make_virtual_directories(catalog: Catalog) -> None:
    """Real and empty, for `chdir` and for descriptors. Other nodes may be making the same ones."""
    entries = catalog.entries
    wanted = known_as(entries, stat.S_IFDIR) & (entries["device"] == VIRTUAL_DEVICE)
    for entry in np.flatnonzero(wanted).tolist():  # parents come first
        path = catalog.path_of(entry)
        try:
            with suppress(FileExistsError):
                os.mkdir(path)
        except OSError as error:
            raise CannotCacheError(f"cannot create {os.fsdecode(path)}: {error.strerror}") from None
    links = known_as(entries, stat.S_IFLNK) & (entries["device"] == VIRTUAL_DEVICE)
    waiting = np.flatnonzero(links).tolist()
    # One may lead through another.
    while len(left := [each for each in waiting if not _make_link(catalog, each)]) < len(waiting):
        waiting = left


def _make_link(catalog: Catalog, link: int) -> bool:
    """Only one that leads to a directory of its own dataset, so that none can lead a write outside."""
    path, top = catalog.path_of(link), link
    while catalog.view.entries[top].device == VIRTUAL_DEVICE:
        top = catalog.view.entries[top].parent
    directory = os.path.dirname(path)
    if not os.path.isdir(target := os.path.join(directory, catalog.after_name(link))):
        return False
    if ((target := os.path.realpath(target)) + b"/").startswith(catalog.path_of(top) + b"/"):
        with suppress(OSError):
            os.symlink(os.path.relpath(target, directory), path)
    return True


def describe_mounts(catalog: Catalog, session: Session) -> None:
    entries = catalog.entries
    flags = entries["flags"]
    on_disk = entries["device"] != VIRTUAL_DEVICE
    served = on_disk & (flags & (Flag.KNOWN | Flag.BRIDGE) == Flag.KNOWN)
    if not on_disk.all():
        mount_point = _lstat(catalog, int(entries["parent"][np.argmin(on_disk)]))
        session.devices[VIRTUAL_DEVICE] = mount_point.st_dev if mount_point else 0
    for device in np.flatnonzero(np.bincount(entries["device"][served])).tolist():
        for entry in np.flatnonzero(served & (entries["device"] == device))[:SAMPLES].tolist():
            if status := _lstat(catalog, entry):
                session.devices[device] = status.st_dev
                session.renumbers[device] = _may_renumber(catalog.path_of(entry))
                session.inodes_differ |= status.st_ino != catalog.view.entries[entry].ino
                break
    first = np.argmax((flags & Flag.LISTED != 0) | known_as(entries, stat.S_IFREG))
    session.landmark = int(first if flags[first] & Flag.LISTED else entries["parent"][first])
    if status := _lstat(catalog, session.landmark):
        session.landmark_dev, session.landmark_ino = status.st_dev, status.st_ino
