"""Limits sparse files. The catalog has rows for each chunk of a huge file, so a file that is mostly
a hole must not be able to claim any size."""

import os
import stat
from contextlib import suppress

import numpy as np

from milkweed.abi import pump
from milkweed.abi.layout import Flag
from milkweed.base.files import open_path
from milkweed.base.sizes import format_size
from milkweed.sources.folder import known_as
from milkweed.sources.tree import Tree

MOST_HOLES = 1 << 40  # bytes, in all files together: some 20 MB of catalog and tables
VAST = 64 << 20  # a smaller hole costs nothing, since only huge files have chunks
# Lustre reports one block for a file that HSM has released, as is every unread file of an FSx that
# is linked to S3. ZFS does for one that is all a hole.
LARGEST_RELEASED = 5 << 40
BLOCK, SATURATED = 512, 0xFFFF_FFFF


def _is_on_a_server(path: bytes) -> bool:
    with suppress(OSError), open_path(path or b"/") as descriptor:
        return bool(pump.is_on_a_server(descriptor))
    return False


def leave_out_vast_holes(tree: Tree) -> list[str]:
    """Leaves the files with the largest holes uncached, and returns a warning if there are any."""
    holed: list[tuple[int, bytes, int]] = []
    folders = tree.folders()
    for path, folder in folders.items():
        if len(entries := folder.entries) and entries["size"].max() > VAST:
            holes = entries["size"].astype(float) - BLOCK * entries["blocks"].astype(float)
            is_vast = known_as(entries, stat.S_IFREG) & (holes > VAST)
            # A file that is a quarter full, as a compressed one may be, is worth its rows.
            is_vast &= (entries["blocks"] != SATURATED) & (holes > 0.75 * entries["size"])
            is_released = (entries["blocks"] == 1) & (entries["size"] <= LARGEST_RELEASED)
            if (is_vast & is_released).any() and _is_on_a_server(path):
                is_vast &= ~is_released
            holed += [
                (int(holes[index]), path, index) for index in np.flatnonzero(is_vast).tolist()
            ]
    allowance, left_out = MOST_HOLES, []
    for size, path, index in sorted(holed):
        if (allowance := allowance - size) < 0:
            folders[path].entries["flags"][index] = Flag.UNCACHED
            left_out.append(os.fsdecode(os.path.join(path, folders[path].name(index))))
    if not left_out:
        return []
    return [
        f"the holes in the dataset's sparse files come to more than {format_size(MOST_HOLES)}, so "
        f"{len(left_out):,} of them go uncached, such as {left_out[-1]!r}"
    ]
