"""Looks for cached files that have changed where no shim saw it, for the summary to warn of."""

import ctypes
import mmap
import threading
from contextlib import suppress
from pathlib import Path

from milkweed.abi import pump
from milkweed.abi.layout import Phase, View
from milkweed.abi.session import SessionDirectory, now_ms

# How many cached files are compared with the source at the end: usually, and if the job is known to
# have gone round the shim.
FEW_FILES, MANY_FILES = 8, 10_000
LOOK_MS = 1_000


def look_for_unseen_changes(session: SessionDirectory) -> None:
    """While the agent still hears of the job's changes. A hung source is not waited for."""
    state = session.state
    most = MANY_FILES if any(each.taken for each in state.unseen) else FEW_FILES

    def look() -> None:
        with suppress(OSError, ValueError):
            catalog, tables = _mapped(session.path / "catalog"), _mapped(session.path / "tables")
            view = View(session=ctypes.pointer(state))
            pump.view_catalog(view, ctypes.addressof(catalog))
            pump.view_tables(view, ctypes.addressof(tables))
            pump.find_unseen_change(view, most, now_ms() + LOOK_MS)

    if state.phase == Phase.LIVE:
        with suppress(RuntimeError):  # no thread is to be had
            (thread := threading.Thread(target=look, daemon=True)).start()
            thread.join(LOOK_MS / 1000)


def _mapped(path: Path) -> ctypes.c_char:
    with open(path, "r+b") as file:
        return ctypes.c_char.from_buffer(mmap.mmap(file.fileno(), 0))
