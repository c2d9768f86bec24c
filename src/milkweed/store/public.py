"""The public tier: copies that the site has staged, and that every user's job reads in place.

The site stages into it as into any tier, and `open_to_all` then lets the others in. They only ever
read, and only if nobody but the site could have written there.
"""

import ctypes
import os
import stat
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from milkweed.abi import pump
from milkweed.abi.layout import COPY_NAME_SIZE, MAX_TIERS, STORE_FORMAT, VIRTUAL_DEVICE, TierState
from milkweed.abi.settings import Settings
from milkweed.base.files import publish
from milkweed.catalog import Catalog
from milkweed.errors import CannotCacheError, Warn
from milkweed.store.directory import (
    AS_DIRECTORY,
    PUBLIC_DIGEST,
    PUBLIC_HOME,
    PUBLIC_LEDGER,
    SUBDIRECTORIES,
    StoreDirectory,
)
from milkweed.store.ledger import LedgerReader, find_in, versions_of
from milkweed.store.leftovers import Claimed
from milkweed.store.tier import OpenTier

OPEN_COPY_MODE = 0o445


class PublicTier:
    """The public tier, as a job that only reads it sees it."""

    def __init__(self, place: Path) -> None:
        """Raises OSError, or CannotCacheError if a user could have written there."""
        path = place / PUBLIC_HOME / f"store{STORE_FORMAT}-{PUBLIC_DIGEST}-0"
        self.name, self.owner = str(place), place.stat().st_uid
        for each in (place, path.parent, path, *(path / name for name in SUBDIRECTORIES)):
            status = each.stat() if each == place else each.lstat()
            if status.st_uid != self.owner or status.st_mode & 0o022:
                raise CannotCacheError(
                    f"{each} could be written by others than the owner of {place}"
                )
        self.directory = StoreDirectory(os.open(path.parent, AS_DIRECTORY), path)
        self.state = TierState(directory=-1, ledger=-1)  # The pump can change nothing.
        self._records = LedgerReader(self.directory, PUBLIC_LEDGER).news()
        self._versions = np.ascontiguousarray(self._records["name"]["version"])

    def claim(self, catalog: Catalog, pieces: range) -> Claimed:
        found, places = find_in(self._versions, versions_of(catalog, pieces, STORE_FORMAT))
        is_free = catalog.copy_tiers[pieces.start + found] == 0
        found, records = pieces.start + found[is_free], self._records[places[is_free]]
        paths, is_whole = records["name"]["path"], records["part"] == 0
        return Claimed(found, records["checksum"], is_whole | ~np.isin(paths, paths[is_whole]))


def open_public_tier(settings: Settings, warn: Warn) -> PublicTier | None:
    place = settings.site.public
    if not place or settings.is_staging or len(settings.tiers) == MAX_TIERS:
        return None
    try:
        return PublicTier(place)
    except (FileNotFoundError, PermissionError):  # nothing has been staged on this node
        return None
    except (OSError, CannotCacheError) as error:
        warn(f"not using the public cache: {error}")
        return None


def open_to_all(tier: OpenTier, catalog: Catalog, pieces: NDArray[np.intp]) -> None:
    """Lets everybody read these copies on the tier. Raises OSError."""
    directory, buffer = tier.directory, ctypes.create_string_buffer(COPY_NAME_SIZE)
    for piece in pieces.tolist():
        name = pump.name_of_copy(catalog.view, piece, STORE_FORMAT, buffer)
        with suppress(FileNotFoundError):
            os.chmod(name, OPEN_COPY_MODE, dir_fd=directory.descriptor)
    for name in (*SUBDIRECTORIES, ".", ".."):
        os.chmod(name, 0o755, dir_fd=directory.descriptor)
    records = LedgerReader(directory).news()
    names = (name for each in SUBDIRECTORIES for name in directory.names_in(each))
    paths = {int(name[:16], 16) for name in names if not name.endswith(".part")}
    records = records[np.isin(records["name"]["path"], np.array(list(paths), np.uint64))]
    os.sync()  # the others cannot seal a copy, so they take it to be sound
    publish(Path(PUBLIC_LEDGER), records.tobytes(), at=directory.descriptor)
    os.chmod(PUBLIC_LEDGER, 0o644, dir_fd=directory.descriptor)


def are_readable_by_all(catalog: Catalog, pieces: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Returns which pieces all may read, by the modes of each file and of the directories above it."""
    entries = catalog.entries
    at = catalog.pieces["entry"][pieces]
    everybody = stat.S_IRGRP | stat.S_IROTH
    is_open = (entries["mode"][at] & everybody == everybody) & (
        entries["device"][at] != VIRTUAL_DEVICE
    )
    while at.any():
        with_acls = [
            each for each in np.unique(at[is_open]).tolist() if _has_an_acl(catalog.path_of(each))
        ]
        is_open &= ~np.isin(at, with_acls)
        at = entries["parent"][at]
        is_open &= (at == 0) | (entries["mode"][at] & 0o011 == 0o011)
    return np.asarray(is_open)


def _has_an_acl(path: bytes) -> bool:
    """Returns whether an ACL says more than the mode. NFSv4 gives every file three entries."""
    with suppress(OSError):
        return int.from_bytes(os.getxattr(path or b"/", "system.nfs4_acl")[:4]) > 3
    with suppress(OSError):
        return bool(os.getxattr(path or b"/", "system.posix_acl_access"))
    return False
