"""The descriptor that a program gets for a huge virtual file, whose reads the shim then serves."""

import os
import stat

from milkweed.abi import pump
from milkweed.catalog import Catalog


def stand_in(catalog: Catalog, piece: int) -> int:
    """Returns a write-only, sealed descriptor, so that a read which the shim misses fails."""
    with open(pump.checked(pump.create_unchangeable(catalog.size_of(piece))), "rb") as file:
        descriptor = os.open(f"/proc/self/fd/{file.fileno()}", os.O_WRONLY)
    pump.stamp_copy(catalog.view, piece, descriptor)
    os.fchmod(descriptor, stat.S_IXOTH)
    return descriptor
