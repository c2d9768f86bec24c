"""Gives a bucket's directories real, empty counterparts, for `chdir` and for descriptors."""

import os
import stat
from contextlib import suppress

import numpy as np

from milkweed.catalog.mapped import Catalog
from milkweed.errors import CannotCacheError
from milkweed.layout import BUCKET_DEVICE
from milkweed.sources.folder import known_as


def make_directories(catalog: Catalog) -> None:
    """Parents come first in a catalog. Other nodes may be making the same directories."""
    entries = catalog.entries
    wanted = known_as(entries, stat.S_IFDIR) & (entries["device"] == BUCKET_DEVICE)
    for entry in np.flatnonzero(wanted).tolist():
        path = catalog.path_of(entry)
        try:
            with suppress(FileExistsError):
                os.mkdir(path)
        except OSError as error:
            raise CannotCacheError(f"cannot create {os.fsdecode(path)}: {error.strerror}") from None
