"""Finds what an earlier job left. It is unverified: each checksum is tested at the first use."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from milkweed.abi import pump
from milkweed.abi.layout import UNVERIFIED
from milkweed.catalog import Catalog
from milkweed.store.directory import SUBDIRECTORIES, StoreDirectory
from milkweed.store.ledger import LedgerReader, open_ledger, rewrite_ledger
from milkweed.store.tier import OpenTier


def recover(tiers: Sequence[OpenTier], catalog: Catalog) -> None:
    catalog.copy_tiers[:] = 0
    for number, tier in enumerate(tiers, 1):
        pieces, records = LedgerReader(tier.directory, catalog.view).news()
        new = catalog.copy_tiers[pieces] == 0
        pieces, records = pieces[new], records[new]
        present = _delete_strays(tier.directory, records["name"]["version"])
        pieces, records = pieces[present], records[present]
        catalog.checksums[pieces] = records["checksum"]
        catalog.copy_tiers[pieces] = number | UNVERIFIED
        tier.state.used = sum(pump.cost_of_copy(catalog.view, piece) for piece in pieces.tolist())
        rewrite_ledger(tier.directory, records)
        with suppress(OSError):
            tier.state.ledger = open_ledger(tier.directory)


def _delete_strays(directory: StoreDirectory, versions: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Delete half-written and outdated copies. Returns which of the versions have a file."""
    present = np.zeros(len(versions), bool)
    for subdirectory in SUBDIRECTORIES:
        if names := directory.names_in(subdirectory):
            found = np.array([int(name[16:32], 16) for name in names], np.uint64)
            wanted = np.isin(found, versions) & np.array([len(name) == 32 for name in names])
            for index in np.flatnonzero(~wanted).tolist():
                directory.unlink(f"{subdirectory}/{names[index]}")
            present |= np.isin(versions, found[wanted])
    return present
