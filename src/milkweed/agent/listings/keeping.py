"""Keeps the whole listing of the immutable datasets for later jobs, with the code in use."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from milkweed.abi.settings import Dataset, Settings
from milkweed.agent.listings.intake import Intake
from milkweed.agent.listings.suspects import Suspects
from milkweed.base.console import printable
from milkweed.base.threads import Workers
from milkweed.catalog import Catalog, KeptCatalog, Survey, code_in_use, forget_catalogs
from milkweed.errors import Warn
from milkweed.sources.combined import Sources

KEEPING_SECONDS = 10.0  # The job's end waits this long for the last look at the datasets.
log = logging.getLogger(__name__)


class Keeping:
    def __init__(
        self, settings: Settings, sources: Sources, catalog: Catalog, intake: Intake, warn: Warn
    ) -> None:
        self._sources, self._catalog, self._intake, self._warn = sources, catalog, intake, warn
        self.datasets = _datasets_to_keep(settings)
        self._settings = replace(settings, datasets=self.datasets)
        self._suspects = Suspects(catalog, sources)
        self.ended_by: str | None = None  # why the next job must list them again
        self._made: tuple[int, NDArray[np.uint64]] | None = None  # its id, and its entries' hashes
        self._remembered: list[int] = []
        self._worker = Workers(1)  # the directory may hang
        self._work: Future[None] | None = None

    def _kept(self, largest_tier: int) -> KeptCatalog:
        return KeptCatalog(self._settings, self._sources, largest_tier)

    def load(self, largest_tier: Callable[[], int]) -> Survey | None:
        if survey := self._kept(largest_tier()).load() if self.datasets else None:
            log.info("using the kept catalog")
        return survey

    def keep(self, survey: Survey, largest_tier: int) -> None:
        def save() -> None:
            try:
                if not self.ended_by:
                    self._kept(largest_tier).save(survey)
            except OSError as error:
                self._warn(
                    f"cannot keep the listing in {self._settings.kept_catalogs} ({error.strerror}), "
                    "so the next job scans again: give --pool"
                )

        self._made = survey.id, survey.entries["hash"].copy()
        self._work = self._worker.submit(save)

    def watch(self) -> None:
        """Forgets the kept listing if the job changes an immutable dataset, or finds it changed."""
        if self.datasets and (not self._work or self._work.done()):
            self._work = self._worker.submit(self._forget_if_changed, False)

    def _forget_if_changed(self, is_the_end: bool) -> None:
        if self.ended_by:
            return
        if self._catalog.trust.has_written_bytecode:
            self.ended_by = "Python has written bytecode there"
        elif path := self._suspects.first_changed(is_the_end):
            self.ended_by = f"'{printable(os.fsdecode(path))}' has changed"
        else:
            return
        settings = self._settings
        names = [dataset.name for dataset in settings.datasets]
        list(
            forget_catalogs((settings.kept_catalogs, settings.usual_catalogs), names, pretend=False)
        )

    def code_last_used(self, largest_tier: int) -> list[int]:
        """Returns the entries of the code that the last job used, if they own their pieces."""
        if not self._intake.kept:
            return []
        survey_id, ids = self._intake.kept
        self._remembered = self._kept(largest_tier).code_last_used(survey_id, len(ids))
        entries = ids[self._remembered].tolist()
        return [each for each in entries if self._catalog.owns_pieces(each)]

    def finish(self, largest_tier: int) -> None:
        """Remembers the code that this job used, for the next to fetch first."""
        if not self.datasets:
            return
        hashes = self._catalog.entries["hash"]
        kept = self._intake.kept
        if known := (kept[0], hashes[kept[1]]) if kept else self._made:
            used = np.flatnonzero(np.isin(known[1], hashes[code_in_use(self._catalog)])).tolist()
            if used and used != self._remembered:
                self._work = self._worker.submit(
                    self._kept(largest_tier).remember_code, known[0], used
                )
        with suppress(TimeoutError):
            self._worker.submit(self._forget_if_changed, True).result(KEEPING_SECONDS)


def _datasets_to_keep(settings: Settings) -> tuple[Dataset, ...]:
    """Returns the immutable ones. Virtual ones are listed together, so all or none are kept."""
    keeps_virtual = all(each.is_immutable for each in settings.datasets if each.is_virtual)
    kept = (e for e in settings.datasets if e.is_immutable and (keeps_virtual or not e.is_virtual))
    return tuple(kept) if settings.kept_catalogs else ()
