"""Finds what an earlier job left. It is unverified: each checksum is tested at the first use."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from milkweed.abi import pump
from milkweed.abi.layout import UNVERIFIED
from milkweed.catalog import Catalog
from milkweed.store.assemblies import Assemblies, name_of_draft
from milkweed.store.directory import SUBDIRECTORIES, StoreDirectory
from milkweed.store.ledger import LedgerReader, open_ledger, rewrite_ledger
from milkweed.store.tier import OpenTier


def recover(tiers: Sequence[OpenTier], catalog: Catalog, assemblies: Assemblies) -> None:
    catalog.copy_tiers[:] = 0
    for index, tier in enumerate(tiers):
        pieces, records = LedgerReader(tier.directory, catalog.view).news()
        new = catalog.copy_tiers[pieces] == 0
        pieces, records = pieces[new], records[new]
        chunks = _chunks_by_file(catalog, pieces[records["part"] != 0])
        drafts = {
            name_of_draft(catalog, whole): whole
            for whole in chunks
            if not catalog.copy_tiers[whole] and assemblies.tier_of_draft(whole) is None
        }
        present, found = _delete_strays(tier.directory, records["name"]["version"], drafts)
        catalog.copy_tiers[pieces[present]] = (index + 1) | UNVERIFIED
        tier.state.used = sum(pump.cost_of_copy(catalog.view, p) for p in pieces[present].tolist())
        for whole in found:
            assemblies.resume(whole, index, [c for c in chunks[whole] if not catalog.copy_tiers[c]])
        for whole in catalog.huge_files:
            if catalog.copy_tiers[whole]:
                assemblies.start_over(whole)
        kept = present | (np.frombuffer(assemblies.inside, np.uint8)[pieces] != 0)
        catalog.checksums[pieces[kept]] = records["checksum"][kept]
        rewrite_ledger(tier.directory, records[kept])
        with suppress(OSError):
            tier.state.ledger = open_ledger(tier.directory)


def _chunks_by_file(catalog: Catalog, chunks: NDArray[np.uint32]) -> dict[int, list[int]]:
    entries, firsts = np.unique(catalog.pieces["entry"][chunks], return_index=True)
    groups = np.split(chunks, firsts)[1:]
    return {catalog.whole_piece(int(e)): g.tolist() for e, g in zip(entries, groups, strict=True)}


def _delete_strays(
    directory: StoreDirectory, versions: NDArray[np.uint64], drafts: dict[str, int]
) -> tuple[NDArray[np.bool_], list[int]]:
    """Delete outdated copies, and other drafts. Returns which versions and drafts have a file."""
    present, kept = np.zeros(len(versions), bool), []
    for subdirectory in SUBDIRECTORIES:
        if names := directory.names_in(subdirectory):
            found = np.array([int(name[16:32], 16) for name in names], np.uint64)
            wanted = np.isin(found, versions) & np.array([len(name) == 32 for name in names])
            for index in np.flatnonzero(~wanted).tolist():
                if (name := f"{subdirectory}/{names[index]}") in drafts:
                    kept.append(drafts[name])
                else:
                    directory.unlink(name)
            present |= np.isin(versions, found[wanted])
    return present, kept
