"""Catalogs of datasets that the user has promised not to change, kept where any node finds them."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from milkweed.abi.layout import CATALOG_FORMAT, VIRTUAL_DEVICE, Flag
from milkweed.abi.session import digest
from milkweed.abi.settings import Settings
from milkweed.base.files import DRAFT_PREFIX, existing_private, make_private, publish
from milkweed.base.threads import Workers
from milkweed.catalog.environments import package_directories
from milkweed.catalog.survey import Survey
from milkweed.catalog.units import TIER_THAT_CUTS_NO_OTHER_WAY
from milkweed.errors import CannotCacheError
from milkweed.sources import KEPT_TOPIC
from milkweed.sources.combined import Sources

USED = ".used1"  # format 1: the catalog's id and then entries' numbers, of 64 bits each
TOP_DIRECTORIES, SAMPLED_NAMES = 48, 16

Homes = Sequence[Path | None]


class KeptCatalog:
    def __init__(self, settings: Settings, sources: Sources, largest_tier: int) -> None:
        assert settings.kept_catalogs
        self._home, self._sources = settings.kept_catalogs, sources
        self._homes = settings.kept_catalogs, settings.usual_catalogs
        self._datasets = [dataset.name for dataset in settings.datasets]
        shown = sorted((dataset.name, str(dataset.path)) for dataset in settings.datasets)
        cut_for = min(largest_tier, TIER_THAT_CUTS_NO_OTHER_WAY)
        archives = [source.fingerprint() for source in sources.all_packed().values()]
        key = digest(shown, settings.include, settings.exclude, cut_for, *archives)
        self._names = [f"catalog{version}-{key}" for version in range(CATALOG_FORMAT, 0, -1)]

    def _paths(self) -> Iterator[Path]:
        return (directory / name for directory in _directories(self._homes) for name in self._names)

    def load(self) -> Survey | None:
        """None if there is none, or if it is damaged, or if the dataset is seen to have changed."""
        for path in self._paths():
            with suppress(OSError, CannotCacheError):
                if self._seems_true(survey := Survey(memoryview(path.read_bytes()))):
                    return survey
        return None

    def _seems_true(self, survey: Survey) -> bool:
        """Names that come or go show in their directory's times, and the top ones come first."""
        entries = survey.entries
        flags = np.ascontiguousarray(entries["flags"])
        listed = np.flatnonzero(flags & Flag.LISTED)
        known = np.flatnonzero(flags & (Flag.KNOWN | Flag.BRIDGE) == Flag.KNOWN)
        # Other ones each time, so that a broken promise comes out in the end.
        samples = np.frombuffer(os.urandom(4 * SAMPLED_NAMES), np.uint32) % max(len(known), 1)
        chosen = {*listed[:TOP_DIRECTORIES].tolist(), *known[: TOP_DIRECTORIES // 4].tolist()}
        chosen.update(package_directories(survey, listed))
        chosen.update(known[samples].tolist() if len(known) else ())

        def is_unchanged(entry: int) -> bool:
            kept = survey.identity_of(entry)
            if entries["device"][entry] == VIRTUAL_DEVICE and survey.is_directory(entry):
                return True
            now = self._sources.identify_again(kept)
            return bool(
                now
                and now._replace(ino=0) == kept._replace(ino=0)
                and (now.ino == kept.ino or kept.ctime % 10**9)
            )

        workers = Workers(16)
        try:
            return all(workers.map(is_unchanged, chosen))
        finally:
            workers.close()

    def save(self, survey: Survey) -> None:
        """Raises OSError. One with fresh entries is not kept: they may have changed since, unseen."""
        self.forget()
        flags = survey.entries["flags"]
        if not (flags & (Flag.FRESH | Flag.BRIDGE | Flag.KNOWN) == Flag.FRESH | Flag.KNOWN).any():
            directory, name = make_private(self._home, KEPT_TOPIC), self._names[0]
            publish(directory / f"{name}.json", json.dumps(self._datasets).encode())
            publish(directory / name, survey.content)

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


def forget_catalogs(homes: Homes, datasets: Sequence[str], pretend: bool) -> Iterator[list[str]]:
    """Those that have any of these datasets, or all. Yields the datasets of each."""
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
        yield from existing_private(home, KEPT_TOPIC)
