"""Catalogs of datasets that the user has promised not to change, kept where any node finds them."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from milkweed.abi.layout import CATALOG_FORMAT, VIRTUAL_DEVICE, Flag, Session
from milkweed.abi.session import digest
from milkweed.abi.settings import Settings
from milkweed.base.files import DRAFT_PREFIX, existing_private, make_private, publish
from milkweed.base.threads import Workers
from milkweed.catalog.mapped import Catalog
from milkweed.catalog.units import TIER_THAT_CUTS_NO_OTHER_WAY
from milkweed.errors import CannotCacheError
from milkweed.sources import KEPT_TOPIC
from milkweed.sources.combined import Sources

TOP_DIRECTORIES, SAMPLED_NAMES = 48, 16


class KeptCatalog:
    def __init__(self, settings: Settings, sources: Sources, largest_tier: int) -> None:
        assert settings.kept_catalogs
        self._home, self._sources = settings.kept_catalogs, sources
        self._datasets = [dataset.name for dataset in settings.datasets]
        shown = sorted((dataset.name, str(dataset.path)) for dataset in settings.datasets)
        cut_for = min(largest_tier, TIER_THAT_CUTS_NO_OTHER_WAY)
        archives = [source.fingerprint() for source in sources.all_packed().values()]
        key = digest(shown, settings.include, settings.exclude, cut_for, *archives)
        self._name = f"catalog{CATALOG_FORMAT}-{key}"

    def load(self, fresh_file: Callable[[int], Path], session: Session) -> Catalog | None:
        """None if there is none, or if it is damaged, or if the dataset is seen to have changed."""
        for directory in _directories(self._home):
            with suppress(OSError, CannotCacheError):
                kept = directory / self._name
                shutil.copyfile(kept, path := fresh_file(kept.stat().st_size))
                if self._seems_true(catalog := Catalog(path, session)):
                    return catalog
        return None

    def _seems_true(self, catalog: Catalog) -> bool:
        """Names that come or go show in their directory's times, and the top ones come first."""
        entries = catalog.entries
        flags = np.ascontiguousarray(entries["flags"])
        listed = np.flatnonzero(flags & Flag.LISTED)
        known = np.flatnonzero(flags & (Flag.KNOWN | Flag.BRIDGE) == Flag.KNOWN)
        # Other ones each time, so that a broken promise comes out in the end.
        samples = np.frombuffer(os.urandom(4 * SAMPLED_NAMES), np.uint32) % max(len(known), 1)
        chosen = {*listed[:TOP_DIRECTORIES].tolist(), *known[: TOP_DIRECTORIES // 4].tolist()}
        chosen.update(known[samples].tolist() if len(known) else ())

        def is_unchanged(entry: int) -> bool:
            kept = catalog.identity_of(entry)
            if entries["device"][entry] == VIRTUAL_DEVICE and catalog.is_directory(entry):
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

    def save(self, catalog: Catalog) -> None:
        """Raises OSError. One with fresh entries is not kept: they may have changed since, unseen."""
        flags = catalog.entries["flags"]
        if (flags & (Flag.FRESH | Flag.BRIDGE | Flag.KNOWN) == Flag.FRESH | Flag.KNOWN).any():
            return self.forget()
        directory = make_private(self._home, KEPT_TOPIC)
        publish(directory / f"{self._name}.json", json.dumps(self._datasets).encode())
        publish(directory / self._name, catalog.content)

    def forget(self) -> None:
        for directory in _directories(self._home):
            _delete(directory / self._name)


def forget_catalogs(home: Path, datasets: Sequence[str], pretend: bool) -> Iterator[list[str]]:
    """Those that have any of these datasets, or all. Yields the datasets of each."""
    for directory in _directories(home):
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
    for path in (catalog, catalog.with_name(f"{catalog.name}.json")):
        with suppress(OSError):
            path.unlink()


def _directories(home: Path) -> Iterator[Path]:
    return existing_private(home, KEPT_TOPIC)
