"""Makes imports cheaper. Every node of a job makes ours at once, often from a shared file system."""

import gc
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, all_suffixes
from importlib.util import spec_from_file_location

SUFFIXES = sorted(
    all_suffixes(), key=lambda suffix: suffix.startswith(".py")
)  # as Python tries them


@cache
def _names_in(directory: str) -> frozenset[str]:
    try:
        return frozenset(os.listdir(directory))
    except FileNotFoundError:
        return frozenset()


class _ListingFinder:
    """Python's own looks at each directory again for each module, and at the module twice."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        """Leaves to Python whatever is unusual, such as a zip file or a namespace package."""
        leaf = name.rpartition(".")[2]
        with suppress(OSError):
            for directory in sys.path if path is None else path:
                names, stem = _names_in(directory or "."), os.path.join(directory, leaf)
                if leaf in names:
                    is_plain = "__init__.py" in _names_in(stem)
                    return (
                        spec_from_file_location(name, f"{stem}/__init__.py") if is_plain else None
                    )
                for suffix in SUFFIXES:
                    if leaf + suffix in names:
                        return spec_from_file_location(name, stem + suffix)
        return None


@cache
def import_quickly() -> None:
    """For a process of our own, which must then call `end_start_up`."""
    gc.disable()  # all that imports make lasts for good
    if not sys.flags.safe_path:
        del sys.path[0]  # the script's or the working directory, where each module is sought first
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _ListingFinder)


def end_start_up() -> None:
    gc.freeze()
    gc.enable()
