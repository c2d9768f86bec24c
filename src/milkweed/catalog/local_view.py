"""What a node must do on its own file systems for the entries that its catalog gains."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from milkweed.abi import pump
from milkweed.abi.layout import VIRTUAL_DEVICE, Trait
from milkweed.catalog.mapped import Catalog
from milkweed.errors import CannotCacheError
from milkweed.sources.folder import known_as
from milkweed.sources.mount_point import make_directory, make_link


class LocalView:
    def __init__(self, catalog: Catalog, on_mount: Callable[[int], None]) -> None:
        """`on_mount` gets the device of each mount, before any file on it can be copied."""
        self._catalog, self._on_mount, self._held_devices = catalog, on_mount, {VIRTUAL_DEVICE}

    def follow(self, added: range) -> None:
        """Raises CannotCacheError if a virtual dataset cannot be shown."""
        self._hold_mounts(added)
        catalog, session = self._catalog, self._catalog.session
        if session.setup.has_virtual_datasets and not session.findings.devices[VIRTUAL_DEVICE]:
            directories = catalog.directories
            shown = directories["entry"][directories["traits"] & Trait.VIRTUAL != 0].tolist()
            if shown:
                _make_virtual_directories(catalog, shown)
                session.findings.devices[VIRTUAL_DEVICE] = os.stat(catalog.path_of(shown[0])).st_dev

    def _hold_mounts(self, added: range) -> None:
        """Holds each mount open, or an automounter would unmount a source that the cache keeps idle."""
        entries = self._catalog.entries[added.start : added.stop]
        files = np.flatnonzero(known_as(entries, stat.S_IFREG))
        devices, firsts = np.unique(entries["device"][files], return_index=True)
        for device, file in zip(devices.tolist(), files[firsts].tolist(), strict=True):
            if device not in self._held_devices:
                self._held_devices.add(device)
                with suppress(OSError):
                    # We hold a directory, since NFS cannot quite delete a file that is open.
                    directory = self._catalog.path_of(int(entries["parent"][file]))
                    held = os.open(directory, os.O_PATH)  # until the agent ends
                    self._catalog.findings.renumbers[device] = pump.may_renumber_inodes(held)
                    self._on_mount(os.fstat(held).st_dev)


def _make_virtual_directories(catalog: Catalog, directories: list[int]) -> None:
    """Makes real, empty directories, for `chdir` and descriptors. Other nodes may be at it too."""
    for path in map(catalog.path_of, directories):  # parents come first
        try:
            make_directory(path)
        except OSError as error:
            raise CannotCacheError(f"cannot create {os.fsdecode(path)}: {error.strerror}") from None
    entries = catalog.entries
    links = known_as(entries, stat.S_IFLNK) & (entries["device"] == VIRTUAL_DEVICE)
    waiting = np.flatnonzero(links).tolist()
    # One may lead through another.
    while len(left := [each for each in waiting if not _make_link(catalog, each)]) < len(waiting):
        waiting = left


def _make_link(catalog: Catalog, link: int) -> bool:
    """Makes a link if it leads to a directory of its own dataset, so that none can lead a write
    outside. Returns False if its target is not there yet."""
    path, top = catalog.path_of(link), link
    while catalog.view.entries[top].device == VIRTUAL_DEVICE:
        top = catalog.view.entries[top].parent
    directory = os.path.dirname(path)
    if not os.path.isdir(target := os.path.join(directory, catalog.after_name(link))):
        return False
    if ((target := os.path.realpath(target)) + b"/").startswith(catalog.path_of(top) + b"/"):
        with suppress(OSError):
            make_link(os.path.relpath(target, directory), path)
    return True
