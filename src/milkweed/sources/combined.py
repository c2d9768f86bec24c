"""Puts all of a job's sources together."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from milkweed.abi.settings import Dataset
from milkweed.sources.directory import DirectorySource, Scanner, leave_out_vast_holes, scan_part
from milkweed.sources.filters import Filter
from milkweed.sources.interface import Identity, PackedSource, Source, Surroundings, order_prefix
from milkweed.sources.kinds import bucket_module, open_packed
from milkweed.sources.tree import Tree

__all__ = ["Scanner", "Sources"]


class Sources:
    def __init__(
        self,
        datasets: Sequence[Dataset],
        surroundings: Surroundings | None = None,
        mounts: Sequence[Path] = (),
    ) -> None:
        """`mounts` are those that stand in for datasets, in a job that has none."""
        self._datasets, self._surroundings = datasets, surroundings or Surroundings()
        self._lock = threading.Lock()
        self._opened: dict[Dataset, Source] = {}
        self._roots = {
            each: os.path.realpath(os.fsencode(each.path)) + b"/"
            for each in datasets
            if each.is_virtual
        }
        self._directories = DirectorySource(datasets, mounts)
        self.are_all_real = not any(dataset.is_virtual for dataset in datasets)

    def _virtual(self, dataset: Dataset) -> Source:
        """Returns a dataset's source. It is opened at first use, since its libraries load slowly."""
        with self._lock:
            if dataset not in self._opened:
                self._opened[dataset] = (
                    open_packed(dataset, self._surroundings)
                    if dataset.is_archive
                    else bucket_module(dataset.name).open_source(dataset)
                )
            return self._opened[dataset]

    def all_packed(self) -> dict[str, PackedSource]:
        """Returns the sources of the archives, by their URLs."""
        archives = (each for each in self._datasets if each.is_archive)
        return {each.name: cast(PackedSource, self._virtual(each)) for each in archives}

    def scanner(self, tree: Tree, chosen: Filter, off_limits: Sequence[Path] = ()) -> Scanner:
        """Returns one for the datasets that are on file systems."""
        return self._directories.scanner(tree, chosen, off_limits)

    def prune(self, tree: Tree) -> Sequence[str]:
        """Leaves out of a finished tree what no catalog should have. Returns warnings."""
        tree.gather_loose()
        return leave_out_vast_holes(tree)

    def list_virtual(
        self, tree: Tree, chosen: Filter, off_limits: Sequence[Path] = ()
    ) -> Sequence[str]:
        """Adds the virtual datasets to the tree, and returns warnings for the user."""
        warnings = list(self._directories.list(tree, chosen, off_limits))
        for dataset, root in self._roots.items():
            warnings += self._virtual(dataset).list(tree, chosen.at(root[:-1]), off_limits)
        return warnings

    def scan_part(self, order: bytes) -> bytes | None:
        """Carries out an order from another node's scan. Returns None if this node cannot."""
        for url, source in self.all_packed().items():
            if order.startswith(prefix := order_prefix(url)):
                return source.help(order[len(prefix) :])
        return scan_part(order)

    def _dataset_of(self, path: bytes) -> Dataset | None:
        return next((each for each, root in self._roots.items() if path.startswith(root)), None)

    def is_mount_point(self, path: bytes) -> bool:
        """Returns whether a virtual dataset appears there, so that each job moves its times."""
        return path + b"/" in self._roots.values()

    def of(self, path: bytes) -> Source:
        dataset = self._dataset_of(path)
        return self._virtual(dataset) if dataset else self._directories

    def packed(self, path: bytes) -> PackedSource | None:
        dataset = self._dataset_of(path)
        return (
            cast(PackedSource, self._virtual(dataset)) if dataset and dataset.is_archive else None
        )

    def identify_again(self, listed: Identity) -> Identity | None:
        if packed := self.packed(listed.path):
            return listed if packed.is_current(listed) else None
        return self.of(listed.path).identify(listed.path)
