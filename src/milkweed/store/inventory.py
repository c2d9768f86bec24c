"""What a node's tiers hold, for `status` and `clean`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from milkweed.base.files import open_if_private, private_paths
from milkweed.store.directory import StoreDirectory, directories_in
from milkweed.store.temporary import is_temporary


@dataclass(frozen=True)
class Holding:
    path: str
    datasets: list[str]
    copies: int
    bytes: int
    last_used: float
    in_use: bool
    is_temporary: bool  # in memory, until its job ends


def _directories(tiers: Iterable[Path]) -> Iterator[StoreDirectory]:
    for path in (path for tier in tiers for path in private_paths(tier)):
        if (home := open_if_private(path)) is not None:
            try:
                for directory in directories_in(home, path):
                    with closing(directory):
                        yield directory
            finally:
                os.close(home)


def _describe(directory: StoreDirectory, in_use: bool) -> Holding:
    sizes = [size for _, size in directory.copies()]
    return Holding(
        str(directory.path),
        directory.datasets(),
        len(sizes),
        sum(sizes),
        directory.last_used(),
        in_use,
        is_temporary(directory.path.parent.parent),
    )


def holdings(tiers: Iterable[Path]) -> Iterator[Holding]:
    for directory in _directories(tiers):
        with directory.if_idle() as idle:
            pass
        yield _describe(directory, not idle)


def remove(tiers: Iterable[Path], datasets: Iterable[str], pretend: bool) -> Iterator[Holding]:
    """Delete the copies of these datasets, or of all. Those in use are listed too, but stay."""
    wanted = set(datasets)
    for directory in _directories(tiers):
        if not wanted or wanted & set(directory.datasets()):
            with directory.if_idle() as idle:
                holding = _describe(directory, not idle)
                if idle and not pretend:
                    directory.remove()
            yield holding
