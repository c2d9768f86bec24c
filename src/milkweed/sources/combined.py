"""All of a job's sources together."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from milkweed.abi.settings import Dataset
from milkweed.sources.directory import DirectorySource, scan_part
from milkweed.sources.filters import Filter
from milkweed.sources.interface import Source
from milkweed.sources.kinds import module_for
from milkweed.sources.tree import Tree


class Sources:
    def __init__(self, datasets: Sequence[Dataset]) -> None:
        self._datasets = datasets
        self._directories = DirectorySource(datasets)
        self.are_all_real = not any(dataset.is_virtual for dataset in datasets)

    @cached_property
    def _virtual(self) -> dict[bytes, Source]:
        """By their directories. Their libraries are slow to load, so not before they are needed."""
        return {
            os.path.realpath(os.fsencode(each.path)) + b"/": module_for(each.url).open_source(each)
            for each in self._datasets
            if each.url
        }

    def list(self, tree: Tree, chosen: Filter, off_limits: Sequence[Path] = ()) -> Sequence[str]:
        """Returns warnings for the user."""
        sources = [self._directories, *self._virtual.values()]
        return [warning for source in sources for warning in source.list(tree, chosen, off_limits)]

    @staticmethod
    def scan_part(order: bytes) -> bytes | None:
        """As a helper of another node's scan."""
        return scan_part(order)

    def of(self, path: bytes) -> Source:
        for root, source in self._virtual.items():
            if path.startswith(root):
                return source
        return self._directories
