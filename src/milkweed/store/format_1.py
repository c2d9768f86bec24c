"""What to mind when taking over the copies of format 1, which knew a file by its size and times."""

import numpy as np
from numpy.typing import NDArray

from milkweed.catalog import Catalog

SECOND = 1_000_000_000


def may_be_swapped(catalog: Catalog, pieces: NDArray[np.uint32], since: float) -> NDArray[np.bool_]:
    """Returns which pieces may be other files by now. Where times are whole seconds, a file can pass
    for another that was made with it. It takes the other's path by a move, which shows in its own
    ctime or in that of a directory above it."""
    entries = catalog.entries
    files = at = catalog.pieces["entry"][pieces]
    below_one = np.zeros(len(pieces), bool)
    while at.any():
        at = entries["parent"][at]
        ctimes, mtimes = entries["ctime"][at], entries["mtime"][at]
        # Adding a name to a directory sets both its times, and moving it only the one.
        below_one |= (ctimes >= int(since) * SECOND) & (ctimes != mtimes)
    return np.asarray(below_one & (entries["ctime"][files] % SECOND == 0))
