"""The tip for a job whose Python lies on a network file system, and is not cached."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from milkweed.abi.settings import Dataset
from milkweed.config.datasets import lies_within
from milkweed.config.host import is_on_the_network


def tip_for(command: Sequence[str], datasets: Sequence[Dataset]) -> str | None:
    """Returns the tip, or None. A script such as torchrun is taken to lie beside its interpreter."""
    if not command or not (program := shutil.which(command[0])):
        return None
    prefix = (path := Path(program).absolute()).parent.parent
    if not is_on_the_network(prefix) or any(lies_within(prefix, each.path) for each in datasets):
        return None
    is_python = path.name.startswith("python") and path.parent.name == "bin"
    if not is_python and not any((prefix / name).exists() for name in ("pyvenv.cfg", "conda-meta")):
        return None
    return (
        f"tip: every node imports from {prefix}, on a network file system: add it to the datasets"
    )
