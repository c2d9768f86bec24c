"""Catalogs of datasets that the user has promised not to change, kept where any node finds them."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from milkweed.abi import pump
from milkweed.abi.layout import CATALOG_FORMAT, VIRTUAL_DEVICE, Flag
from milkweed.abi.session import digest
from milkweed.abi.settings import Settings
from milkweed.base.files import DRAFT_PREFIX, existing_private, make_private, publish
from milkweed.base.threads import Workers
from milkweed.catalog.entries import EntryTable
from milkweed.catalog.environments import package_directories
from milkweed.catalog.survey import Survey
from milkweed.catalog.units import TIER_THAT_CUTS_NO_OTHER_WAY
from milkweed.errors import CannotCacheError
from milkweed.sources import KEPT_ENDING, keep_within_budget, note_use
from milkweed.sources.combined import Sources

USED = ".used1"  # format 1: the catalog's id and then entries' numbers, of 64 bits each
# Before a kept catalog is used, so many of its directories and names are compared with the source.
TOP_DIRECTORIES, SAMPLED_NAMES = 48, 16

MOST_COMPARED = 2000  # A directory with more names is not compared name by name.

Homes = Sequence[Path | None]
Listing = dict[bytes, int | None]  # the ctime of each name, where that is known


class KeptCatalog:
    def __init__(self, settings: Settings, sources: Sources, largest_tier: int) -> None:
        assert settings.kept_catalogs
        self._home, self._sources = settings.kept_catalogs, sources
        self._homes = settings.kept_catalogs, settings.usual_catalogs
        self._datasets = [dataset.name for dataset in settings.datasets]
        shown = sorted((dataset.name, str(dataset.path)) for dataset in settings.datasets)
        cut_for = min(largest_tier, TIER_THAT_CUTS_NO_OTHER_WAY)
        archives = [
            source.fingerprint()
            for url, source in sources.all_packed().items()
            if url in self._datasets
        ]
        key = digest(shown, settings.include, settings.exclude, cut_for, *archives)
        self._names = [f"catalog{version}-{key}" for version in range(CATALOG_FORMAT, 0, -1)]

    def _paths(self) -> Iterator[Path]:
        return (directory / name for directory in _directories(self._homes) for name in self._names)

    def load(self) -> Survey | None:
        """Returns the kept survey; or None if there is none, it is damaged, or the data has changed."""
        for path in self._paths():
            with suppress(OSError, CannotCacheError):
                if self._seems_true(survey := Survey(memoryview(path.read_bytes()))):
                    note_use(path)
                    return survey
        return None

    def _seems_true(self, survey: Survey) -> bool:
        """Compares the top directories and a few other names with the source."""
        entries, is_mount_point = survey.entries, self._sources.is_mount_point
        flags = np.ascontiguousarray(entries["flags"])
        listed = np.flatnonzero(flags & Flag.LISTED)
        known = np.flatnonzero(flags & (Flag.KNOWN | Flag.PARTLY_LISTED) == Flag.KNOWN)
        # The sample differs each time, so that a broken promise comes out in the end.
        samples = np.frombuffer(os.urandom(4 * SAMPLED_NAMES), np.uint32) % max(len(known), 1)
        chosen = {*listed[:TOP_DIRECTORIES].tolist(), *known[: TOP_DIRECTORIES // 4].tolist()}
        chosen.update(package_directories(survey, listed))
        chosen.update(known[samples].tolist() if len(known) else ())

        def is_unchanged(entry: int) -> bool:
            kept = survey.identity_of(entry)
            is_virtual = entries["device"][entry] == VIRTUAL_DEVICE
            if survey.is_directory(entry) and (is_virtual or is_mount_point(kept.path)):
                return True
            now = self._sources.identify_again(kept)
            if now and now._replace(ino=0) == kept._replace(ino=0):
                return bool(now.ino == kept.ino or kept.ctime % 10**9)
            if not flags[entry] & Flag.LISTED:
                return False
            # A name may have come and gone, as a journal does.
            listing = listing_of(survey, np.flatnonzero(entries["parent"] == entry).tolist())
            return is_listing_unchanged(kept.path, listing, is_mount_point)

        workers = Workers(16)
        try:
            return all(workers.map(is_unchanged, chosen))
        finally:
            workers.close()

    def save(self, survey: Survey) -> None:
        """Keeps the survey, unless fresh entries may have changed unseen. Raises OSError."""
        self.forget()
        flags = survey.entries["flags"]
        fresh = flags & (Flag.FRESH | Flag.PARTLY_LISTED | Flag.KNOWN) == Flag.FRESH | Flag.KNOWN
        fresh &= survey.entries["device"] != VIRTUAL_DEVICE  # these have versions to go by
        paths = map(survey.path_of, np.flatnonzero(fresh).tolist())
        if all(map(self._sources.is_mount_point, paths)):
            directory, name = make_private(self._home, KEPT_ENDING), self._names[0]
            publish(directory / f"{name}.json", json.dumps(self._datasets).encode())
            publish(directory / name, survey.content)
            keep_within_budget(directory)

    def code_last_used(self, survey_id: int, entry_count: int) -> list[int]:
        """Returns entries as the kept survey numbers them."""
        for path in self._paths():
            with suppress(OSError, ValueError):
                numbers = np.frombuffer(path.with_name(path.name + USED).read_bytes(), "<u8")
                if numbers[:1].tolist() == [survey_id]:
                    return list(numbers[1:][numbers[1:] < entry_count].tolist())
        return []

    def remember_code(self, survey_id: int, entries: list[int]) -> None:
        content = np.array([survey_id, *entries], "<u8").tobytes()
        for path in self._paths():
            with suppress(OSError):
                if path.exists():
                    publish(path.with_name(path.name + USED), content)

    def forget(self) -> None:
        for path in self._paths():
            _delete(path)


def listing_of(table: EntryTable, members: Sequence[int]) -> Listing | None:
    """Returns None if the directory has too many names to compare."""
    if len(members) > MOST_COMPARED:
        return None
    entries = ((member, table.view.entries[member]) for member in members)
    return {
        table.name_of(member): entry.ctime if entry.flags & Flag.KNOWN else None
        for member, entry in entries
        if not entry.flags & Flag.DOT
    }


def is_listing_unchanged(
    directory: bytes, listing: Listing | None, is_ignored: Callable[[bytes], bool]
) -> bool:
    with suppress(OSError):
        for name in {*listing, *os.listdir(directory)} if listing is not None else ():
            if is_ignored(path := os.path.join(directory, name)):
                continue
            pump.count_own_calls(1)
            if (listing or {}).get(name, 0) not in (None, os.lstat(path).st_ctime_ns):
                return False
        return listing is not None
    return False


def forget_catalogs(homes: Homes, datasets: Sequence[str], pretend: bool) -> Iterator[list[str]]:
    """Deletes the catalogs that have any of these datasets, or all. Yields the datasets of each."""
    for directory in _directories(homes):
        for label in sorted(directory.glob("catalog*.json")):
            its: list[str] = []
            with suppress(OSError, ValueError, TypeError):
                its = [str(name) for name in json.loads(label.read_bytes())]
            if not datasets or set(datasets) & set(its):
                if not pretend:
                    _delete(label.with_suffix(""))
                yield its
        for draft in directory.glob(f"{DRAFT_PREFIX}*") if not datasets and not pretend else ():
            _delete(draft)


def _delete(catalog: Path) -> None:
    for path in (catalog.with_name(catalog.name + ending) for ending in ("", ".json", USED)):
        with suppress(OSError):
            path.unlink()


def _directories(homes: Homes) -> Iterator[Path]:
    for home in dict.fromkeys(filter(None, homes)):
        yield from existing_private(home, KEPT_ENDING)
