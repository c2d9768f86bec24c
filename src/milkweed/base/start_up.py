"""Makes imports cheaper. Every node of a job makes ours at once, often from a shared file system."""

import gc
import os
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location

PACKAGES = ("milkweed.", "numpy.", "click.", "msgspec.")


@cache
def _names_in(directory: str) -> list[str]:
    return os.listdir(directory)


class _ListingFinder:
    """Python's own looks at a directory again for each module, and at the module twice."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if not path or not name.startswith(PACKAGES):
            return None
        stem = os.path.join(path[0], leaf := name.rpartition(".")[2])
        try:
            is_package = leaf in _names_in(path[0]) and "__init__.py" in _names_in(stem)
            if not is_package and f"{leaf}.py" not in _names_in(path[0]):
                return None
        except OSError:  # it may be in a zip file
            return None
        file = f"{stem}/__init__.py" if is_package else f"{stem}.py"
        return spec_from_file_location(name, file, loader=SourceFileLoader(name, file))


@cache
def import_quickly() -> None:
    """For a process of our own, which must then call `end_start_up`."""
    gc.disable()  # all that imports make lasts for good
    if not sys.flags.safe_path:
        del sys.path[0]  # the script's or the working directory, where each module is sought first
    sys.meta_path.insert(0, _ListingFinder)


def end_start_up() -> None:
    gc.freeze()
    gc.enable()
