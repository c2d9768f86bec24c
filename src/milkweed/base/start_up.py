"""Makes the imports of our own processes cheaper."""

import gc
import sys
from functools import cache


@cache
def import_quickly() -> None:
    """Pauses the collector until `end_start_up`, since all that imports make lasts for good."""
    gc.disable()
    if not sys.flags.safe_path:
        del sys.path[0]  # the script's or the working directory, where each module is sought first


def end_start_up() -> None:
    gc.freeze()
    gc.enable()
