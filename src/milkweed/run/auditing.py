"""Gives a job the auditor, which serves shared libraries (native/auditor/)."""

import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from milkweed.abi.layout import AUDITED_NAMESPACES, AUDITOR_WORKS
from milkweed.abi.libraries import library, preloadable

# In hexadecimal, by which the auditor tells it from a setting of the job's own.
ROOM_FOR_JEMALLOC = f"glibc.rtld.nns={AUDITED_NAMESPACES:#x}"
MOST_NAMESPACES = 16


def _costs_nothing(auditor: Path) -> bool:
    """Returns whether an auditor costs this loader nothing. Distributions patch it, so we ask it."""
    asking = {"LD_AUDIT": str(auditor), "MILKWEED_ASKS_AUDITOR": "1"}
    with suppress(OSError):
        return (
            subprocess.call(["/bin/sh", "-c", ":"], env=asking, stderr=subprocess.DEVNULL)
            == AUDITOR_WORKS
        )
    return False


def auditing_variables(environment: Mapping[str, str], session: Path) -> dict[str, str]:
    if not _costs_nothing(auditor := preloadable(library("auditor"), session)):
        return {}
    others = [
        each
        for each in environment.get("LD_AUDIT", "").split(":")
        if Path(each).name != auditor.name
    ]
    auditors = [*filter(None, others), str(auditor)]
    if AUDITED_NAMESPACES + len(auditors) > MOST_NAMESPACES:
        return {}  # the loader would refuse to start any program
    tunables = environment.get("GLIBC_TUNABLES", "")
    if "glibc.rtld.nns=" not in tunables:
        tunables = ":".join(filter(None, [ROOM_FOR_JEMALLOC, tunables]))
    return {"LD_AUDIT": ":".join(auditors), "GLIBC_TUNABLES": tunables}
