"""Asks the job's leader for what this node's catalog lacks, or no longer believes."""

import os
import threading
import time

import numpy as np
from numpy.typing import NDArray

from milkweed.abi import pump
from milkweed.abi.layout import (
    LEAST_ALWAYS_CHECKED,
    SMALL_FILE,
    Flag,
    Mark,
    Need,
    Status,
    Trait,
    Version,
)
from milkweed.abi.settings import Settings
from milkweed.agent.listings.demand import Demand
from milkweed.agent.listings.intake import Intake
from milkweed.agent.listings.surveyor import Surveyor
from milkweed.base.files import path_below
from milkweed.base.threads import KeyedLock
from milkweed.catalog import Catalog
from milkweed.errors import Warn
from milkweed.pool import Job, Membership
from milkweed.pool.messages import Want
from milkweed.sources import Filter
from milkweed.sources.combined import Sources

LISTING_SECONDS = 1.0  # A call waits this long for its own directory's listing.
# A small file that keeps changing is copied ever more rarely.
FREE_VERSIONS, FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 3, 0.1, 10.0
QUIET_SECONDS = 3.5  # A new listing could be believed this long after a doubt.
REMINDING_SECONDS = 3.0  # After this much silence, the leader is asked again to list the datasets.
OTHER_FILES = 8  # The user is told once the leader has failed to see this many of our files.
MOST_REMEMBERED, MOST_RENEWALS = 1 << 16, 20_000


class Wants:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        sources: Sources,
        job: Job,
        membership: Membership,
        intake: Intake,
        surveyor: Surveyor,
        warn: Warn,
    ) -> None:
        self._catalog, self._sources, self._job = catalog, sources, job
        self._membership, self._intake, self._surveyor, self._warn = (
            membership,
            intake,
            surveyor,
            warn,
        )
        self._filter = Filter(settings.include, settings.exclude)
        self._roots = sorted(os.path.realpath(os.fsencode(each.path)) for each in settings.datasets)
        self._roots += map(os.fsencode, settings.shared_mounts)
        self._demand = Demand(catalog)
        self._lock, self._one_asker = threading.Lock(), KeyedLock()
        self._patient_until: dict[bytes, float] = {}  # by directory
        self._tries: dict[bytes, tuple[int, float]] = {}  # by file: how many, and when the next
        self._due_since: dict[int, float] = {}  # by row of the directories
        self._reminded_at, self._other_files = time.monotonic(), 0

    def ask_leader(self, **wanted: list[bytes]) -> bool:
        """Returns whether the datasets have been listed."""
        want = Want(self._membership.me, **wanted)
        for _ in range(2):  # a leader that is lost is followed by another
            if (leader := self._job.leader()) == self._job.me:
                return self._surveyor.take(want)
            if isinstance(answer := self._job.ask(leader, want), bool):
                return answer
        return False

    def await_listing(self, path: bytes, need: Need) -> Status:
        """Returns OK if the directory has a listing. It waits briefly, and once for each directory."""
        if self._intake.has_listing(path):
            return Status.OK
        root = None if path in self._intake.too_large else self._root_of(path)
        if root is None or not self._admits(path, is_directory=True):
            return Status.REFUSED
        if trees := self._demand.trees_paid_for(root, path):
            self.ask_leader(trees=trees)
        if need == Need.TO_OPEN_A_FILE and not self._demand.pays_for_a_first_listing(path):
            return Status.REFUSED
        with self._lock:
            if len(self._patient_until) > MOST_REMEMBERED:
                self._patient_until.clear()
            now, has_asked = time.monotonic(), path in self._patient_until
            is_new = now > self._patient_until.get(path, 0) + LONGEST_PAUSE_SECONDS
            deadline = self._patient_until[path] = (
                now + LISTING_SECONDS if is_new else self._patient_until[path]
            )
        if is_new:  # the leader may have a listing that this node has missed
            self.ask_leader(**{"changed" if has_asked else "directories": [path]})
        self._intake.wait_for(
            lambda: self._intake.has_listing(path) or path in self._intake.too_large,
            deadline - time.monotonic(),
        )
        return Status.OK if self._intake.has_listing(path) else Status.REFUSED

    def learn(self, path: bytes, version: Version) -> Status:
        """Returns OK once the catalog has that version of the file, and it may be copied."""
        is_one_of_many = (
            version.size < SMALL_FILE and os.path.dirname(path) in self._intake.too_large
        )
        if is_one_of_many or not self._admits(path):
            return Status.REFUSED
        with self._one_asker(path):
            if not self._await_entry(path, version) and self._may_try(path, version):
                self._have_surveyed(path, version)
            return Status.OK if self._await_entry(path, version) else Status.CHANGED

    def _have_surveyed(self, path: bytes, version: Version) -> None:
        def has_come() -> bool:
            return self._entry_of(path, version) is not None

        if self._demand.pays_for_a_new_listing(directory := os.path.dirname(path)):
            self.ask_leader(changed=[directory])
            if self._intake.wait_for(has_come, LISTING_SECONDS):
                return
        self.ask_leader(files=[path])
        if not has_come():
            self._survey_here(path, version)

    def _root_of(self, path: bytes) -> bytes | None:
        return next((root for root in self._roots if path_below(root, path) is not None), None)

    def _admits(self, path: bytes, is_directory: bool = False) -> bool:
        """Returns whether the filters admit the path. They admit all that a link leads to outside."""
        root = self._root_of(path) if self._filter else None
        below = root and path_below(root, path)
        return not (root and below) or self._filter.at(root).admits(below, is_directory)

    def _entry_of(self, path: bytes, version: Version) -> int | None:
        if (entry := self._catalog.find(path)) is None:
            return None
        it = self._catalog.view.entries[entry]
        is_alike = (it.size, it.mtime, it.ctime) == (version.size, version.mtime, version.ctime)
        is_it = (
            it.flags & Flag.KNOWN
            and is_alike
            and pump.inode_to_expect(self._catalog.view, entry) in (0, version.ino)
        )
        return self._catalog.owner_of(entry) if is_it else None

    def _await_entry(self, path: bytes, version: Version) -> bool:
        if (entry := self._entry_of(path, version)) is None:
            return False
        if self._intake.await_outcome(entry):
            return True
        # A new listing may have entered the same version again meanwhile.
        again = self._entry_of(path, version)
        return again is not None and again != entry and self._intake.await_outcome(again)

    def _may_try(self, path: bytes, version: Version) -> bool:
        now = time.monotonic()
        tries, next_at = self._tries.get(path, (0, 0.0))
        if now < next_at and version.size < LEAST_ALWAYS_CHECKED:
            return False
        if len(self._tries) > MOST_REMEMBERED:
            self._tries.clear()
        pause = (
            FIRST_PAUSE_SECONDS * 2 ** min(tries - FREE_VERSIONS, 10)
            if tries >= FREE_VERSIONS
            else 0
        )
        self._tries[path] = tries + 1, now + min(pause, LONGEST_PAUSE_SECONDS)
        return True

    def _survey_here(self, path: bytes, version: Version) -> None:
        """Surveys a file for this node alone, if the leader sees another file at its path."""
        now = self._sources.of(path).identify(path)
        if now and (now.size, now.ctime) == (version.size, version.ctime):
            self._surveyor.survey([path], (), alone=True)
            self._other_files += self._job.leader() != self._job.me
            if self._other_files == OTHER_FILES:
                self._warn(
                    "the dataset's path leads to other files here than on the other nodes, so this "
                    "node caches them one by one"
                )

    # In the background

    def remind_leader(self) -> None:
        """Asks again for the listing, in case its node was lost or its end was missed."""
        now = time.monotonic()
        if now - max(self._reminded_at, self._intake.heard_at) < REMINDING_SECONDS:
            return
        self._reminded_at = now
        if self.ask_leader():
            if self._intake.lacks_virtual_datasets:
                self._surveyor.list_virtual_alone()
            self._intake.note_as_listed()

    def renew_what_has_paid(self, nodes: int) -> None:
        """Asks for a new listing of each directory where checks have cost half as much as that will."""
        directories, now = self._catalog.directories, time.monotonic()
        rows = np.flatnonzero(directories["checks"] != 0)
        names = directories["members"][rows] & 0xFFFF_FFFF
        rows = rows[2 * nodes * directories["checks"][rows].astype(np.int64) >= names].tolist()
        self._due_since = {row: self._due_since.get(row, now) for row in rows}
        due = [row for row in rows if now - self._due_since[row] >= QUIET_SECONDS][:MOST_RENEWALS]
        if not due:
            return
        directories["checks"][due] = 0
        is_listed = directories["traits"][due] & Trait.LISTED != 0
        entries = directories["entry"][due]
        wanted = entries[is_listed].tolist() + self._met_alone_in(entries[~is_listed])
        self.ask_leader(renewals=list(map(self._catalog.path_of, wanted)))

    def _met_alone_in(self, directories: NDArray[np.uint32]) -> list[int]:
        """Returns the files and links in use in directories that belong to no dataset."""
        if not len(directories):
            return []
        marks, entries = self._catalog.marks, self._catalog.entries
        used = np.flatnonzero(marks & (Mark.USED | Mark.DISPLACED) == Mark.USED)
        used = used[np.isin(entries["parent"][used], directories)][:MOST_RENEWALS].tolist()
        return [entry for entry in used if not self._catalog.is_directory(entry)]
