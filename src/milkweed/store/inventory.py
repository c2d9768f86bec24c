"""What a node's tiers hold, for `status` and `clean`."""

import math
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from milkweed.base.console import printable
from milkweed.base.files import open_if_private, private_paths
from milkweed.store.directory import AS_DIRECTORY, PUBLIC_HOME, StoreDirectory, directories_in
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


USERS_HOME = re.compile(r"milkweed-\d+(\.\d)?")


def _homes_in(
    tier: Path, of_all_users: bool, has_public: bool
) -> Iterator[tuple[Path, int | None]]:
    if not of_all_users:
        yield from ((path, open_if_private(path)) for path in private_paths(tier))
    with suppress(OSError):
        if has_public and (path := tier / PUBLIC_HOME).lstat().st_uid == os.geteuid():
            yield path, os.open(path, AS_DIRECTORY)
    with suppress(OSError):
        for name in filter(USERS_HOME.fullmatch, sorted(os.listdir(tier)) if of_all_users else ()):
            with suppress(OSError):
                yield tier / name, os.open(tier / name, AS_DIRECTORY)


def _directories(
    tiers: Iterable[Path], of_all_users: bool, has_public: bool
) -> Iterator[StoreDirectory]:
    for path, home in (
        each for tier in tiers for each in _homes_in(tier, of_all_users, has_public)
    ):
        if home is not None:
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
        list(map(printable, directory.datasets())),
        len(sizes),
        sum(sizes),
        directory.last_used(),
        in_use,
        is_temporary(directory.path.parent.parent),
    )


def holdings(tiers: Iterable[Path], of_all_users: bool = False) -> Iterator[Holding]:
    for directory in _directories(tiers, of_all_users, has_public=True):
        with suppress(OSError):
            with directory.if_idle() as idle:
                pass
            yield _describe(directory, not idle)


class Doomed(NamedTuple):
    """Which copies are to be deleted. Times are of their last use."""

    datasets: Collection[str] = ()  # or all
    before: float = math.inf
    expired_before: float = 0.0  # whatever their datasets
    of_all_users: bool = False

    def includes(self, directory: StoreDirectory) -> bool:
        is_named = not self.datasets or set(self.datasets) & set(directory.datasets())
        return directory.last_used() < (self.before if is_named else self.expired_before)


def remove(tiers: Iterable[Path], doomed: Doomed, pretend: bool) -> Iterator[Holding]:
    """Deletes the doomed directories, and yields each. Those in use are yielded too, but stay."""
    is_of_all = not (doomed.of_all_users or doomed.datasets) and doomed.before == math.inf
    for directory in filter(doomed.includes, _directories(tiers, doomed.of_all_users, is_of_all)):
        with suppress(OSError):  # another user's may be anything
            with directory.if_idle() as idle:
                holding = _describe(directory, not idle)
                if idle and not pretend:
                    directory.remove()
            yield holding
