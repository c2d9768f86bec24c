"""Under --immutable, keeps the whole listing for later jobs, with the code that this one used."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from milkweed.abi.settings import Settings
from milkweed.agent.listings.intake import Intake
from milkweed.base.threads import Workers
from milkweed.catalog import Catalog, KeptCatalog, Survey, code_in_use, forget_catalogs
from milkweed.errors import Warn
from milkweed.sources.combined import Sources

KEEPING_SECONDS = 10.0  # at the job's end
log = logging.getLogger(__name__)


class Keeping:
    def __init__(
        self, settings: Settings, sources: Sources, catalog: Catalog, intake: Intake, warn: Warn
    ) -> None:
        self._settings, self._sources, self._catalog = settings, sources, catalog
        self._intake, self._warn = intake, warn
        self.is_wanted = settings.immutable and settings.kept_catalogs is not None
        self._made: tuple[int, NDArray[np.uint64]] | None = None  # its id, and its entries' hashes
        self._remembered: list[int] = []
        self._has_forgotten = False
        self._worker = Workers(1)  # the directory may hang
        self._work: Future[None] | None = None

    def _kept(self, largest_tier: int) -> KeptCatalog:
        return KeptCatalog(self._settings, self._sources, largest_tier)

    def load(self, largest_tier: Callable[[], int]) -> Survey | None:
        if survey := self._kept(largest_tier()).load() if self.is_wanted else None:
            log.info("using the kept catalog")
        return survey

    def keep(self, survey: Survey, largest_tier: int) -> None:
        def save() -> None:
            try:
                self._kept(largest_tier).save(survey)
            except OSError as error:
                self._warn(
                    f"cannot keep the catalog in {self._settings.kept_catalogs} ({error.strerror}), "
                    "so the next job scans again: give --pool"
                )

        self._made = survey.id, survey.entries["hash"].copy()
        if not self._catalog.session.trust.has_changed_data:
            self._work = self._worker.submit(save)

    def forget_if_changed(self) -> None:
        """The job has broken the promise itself, or has found it broken: under any filters."""
        has_changed = self._catalog.session.trust.has_changed_data
        if self.is_wanted and has_changed and not self._has_forgotten:
            self._has_forgotten, self._work = True, self._worker.submit(self._forget)

    def _forget(self) -> None:
        settings = self._settings
        names = [dataset.name for dataset in settings.datasets]
        list(
            forget_catalogs((settings.kept_catalogs, settings.usual_catalogs), names, pretend=False)
        )

    def code_last_used(self, largest_tier: int) -> list[int]:
        """Returns entries of the catalog that own their pieces."""
        if not self._intake.kept:
            return []
        survey_id, ids = self._intake.kept
        self._remembered = self._kept(largest_tier).code_last_used(survey_id, len(ids))
        entries = ids[self._remembered].tolist()
        return [each for each in entries if self._catalog.owns_pieces(each)]

    def finish(self, largest_tier: int) -> None:
        """Remembers the code that this job used, for the next to fetch first."""
        hashes = self._catalog.entries["hash"]
        kept = self._intake.kept
        if known := (kept[0], hashes[kept[1]]) if kept else self._made:
            used = np.flatnonzero(np.isin(known[1], hashes[code_in_use(self._catalog)])).tolist()
            if used and used != self._remembered:
                self._work = self._worker.submit(
                    self._kept(largest_tier).remember_code, known[0], used
                )
        self.forget_if_changed()
        if self._work:
            with suppress(TimeoutError):
                self._work.result(KEEPING_SECONDS)
