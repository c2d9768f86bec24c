"""The descriptor that a program gets for a huge virtual file, whose reads the shim then serves."""

import fcntl
import os
import stat

from milkweed.abi import pump
from milkweed.catalog import Catalog


def stand_in(catalog: Catalog, piece: int) -> int:
    """Open for writing only and sealed against it, so a read that the shim misses fails."""
    with open(os.memfd_create("milkweed", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC), "rb") as file:
        os.ftruncate(file.fileno(), catalog.size_of(piece))
        descriptor = os.open(f"/proc/self/fd/{file.fileno()}", os.O_WRONLY)
        seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
    pump.stamp_copy(catalog.view, piece, descriptor)
    os.fchmod(descriptor, stat.S_ISVTX)
    return descriptor
