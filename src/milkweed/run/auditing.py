"""Whether a job gets the auditor, which serves shared libraries (native/auditor/).

Not every job does: it costs each process a second libc, and each thread a little of its stack.
"""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from milkweed.abi.layout import AUDITED_NAMESPACES, AUDITOR_WORKS
from milkweed.abi.libraries import library, preloadable
from milkweed.abi.settings import Dataset

SIGNS = re.compile(
    r"\.so(\.\d+)*$|\.libs$|\.(dist|egg)-info$|^(libs?|lib64|plugins?|conda-meta|pyvenv\.cfg|site-packages)$"
)
MOST_NAMES, MOST_DIRECTORIES = 500, 3
# In hexadecimal, by which the auditor tells it from a setting of the job's own.
ROOM_FOR_JEMALLOC = f"glibc.rtld.nns={AUDITED_NAMESPACES:#x}"
MOST_NAMESPACES = 16


def _has_libraries(directory: Path, looks_deeper: bool = True) -> bool:
    """A glance, since every rank of every node takes it, before there is a catalog."""
    with suppress(OSError), os.scandir(directory) as listing:
        entries = list(islice(listing, MOST_NAMES))
        if any(SIGNS.search(entry.name) for entry in entries):
            return True
        below = [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
        if looks_deeper and len(below) <= MOST_DIRECTORIES:
            return any(_has_libraries(each, looks_deeper=False) for each in below)
    return False


def _may_have_libraries(dataset: Dataset, environment: Mapping[str, str]) -> bool:
    searched = ":".join(environment.get(name, "") for name in ("LD_LIBRARY_PATH", "PYTHONPATH"))
    if any(Path(each).is_relative_to(dataset.path) for each in searched.split(":")):
        return True
    is_inside_one = "site-packages" in dataset.path.parts or SIGNS.search(dataset.path.name)
    return bool(is_inside_one) or (not dataset.is_virtual and _has_libraries(dataset.path))


def _costs_nothing(auditor: Path) -> bool:
    """Only the loader can tell, since distributions have patched older versions."""
    asking = {"LD_AUDIT": str(auditor), "MILKWEED_ASKS_AUDITOR": "1"}
    with suppress(OSError):
        return (
            subprocess.call(["/bin/sh", "-c", ":"], env=asking, stderr=subprocess.DEVNULL)
            == AUDITOR_WORKS
        )
    return False


def auditing_variables(
    datasets: Sequence[Dataset], environment: Mapping[str, str], session: Path
) -> dict[str, str]:
    if not any(_may_have_libraries(dataset, environment) for dataset in datasets):
        return {}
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
