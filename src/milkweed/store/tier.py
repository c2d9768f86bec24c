"""This job's part of one tier, and the limit on it."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from milkweed.abi import pump
from milkweed.abi.layout import COPY_NAME_SIZE, PATH_SIZE, STORE_FORMAT, TierState
from milkweed.abi.session import digest
from milkweed.abi.settings import NOTHING_NAMED, Settings, Site, Tier
from milkweed.base.files import open_private
from milkweed.base.sizes import format_size
from milkweed.errors import CannotCacheError, Warn
from milkweed.store.directory import (
    AS_DIRECTORY,
    DIRECTORY_NAME,
    LABEL,
    PUBLIC_DIGEST,
    PUBLIC_HOME,
    StoreDirectory,
    directories_in,
)
from milkweed.store.disk_share import DiskShare, OtherJobs
from milkweed.store.ledger import open_ledger
from milkweed.store.leftovers import Leftovers
from milkweed.store.shares import Share
from milkweed.store.temporary import TemporaryPlace

CLAIMS = 16  # A job claims more of a site's limit in this many steps.
EVICTION_SECONDS = 2.0  # A new copy waits this long for evicted ones to give their space back.
LARGEST_SLACK = 32 << 20  # At most this much more than is needed is deleted at a time.


@dataclass
class _Idle:
    """What an earlier job left. It counts against the limit, and gives way."""

    directory: StoreDirectory
    size: int
    copies: Iterator[tuple[str, int]]


class OpenTier:
    def __init__(
        self, tier: Tier, datasets_digest: str, datasets: Sequence[str], site: Site | None = None
    ) -> None:
        self.name, self._wanted, self._datasets_digest, self._datasets = (
            tier.name,
            tier,
            datasets_digest,
            datasets,
        )
        self.in_memory, self.state = tier.in_memory, TierState(ledger=-1)
        self.is_public = tier.is_public
        self._temporary: TemporaryPlace | None = None
        self._claim_directory()
        if len(os.fsencode(self.directory.path)) + COPY_NAME_SIZE > PATH_SIZE:
            raise CannotCacheError("its path is too long")
        self._check_timestamps()
        self._site = site if site and not tier.is_public else Site()
        self._leftovers: Leftovers | None = None
        # Counting what other jobs left waits until room is needed, and `vacant` is 0 until then.
        self._has_counted = False
        self._idle: deque[_Idle] = deque()
        self._lock = threading.RLock()
        self.has_ended = False
        block = os.stat(LABEL, dir_fd=self.directory.descriptor).st_blocks * 512
        self.disk_share = DiskShare(tier, self._site, self._home, block)
        is_shared = self._site.cache is not None and not tier.in_memory
        self._share = Share(self.directory.path) if is_shared else None
        self.ceiling: int | None = None  # what the site's limit leaves to this job
        self.size = self._temporary.room if self._temporary else self._largest_size()
        self.limit = self.size  # it is lower while the disk or the memory is short
        if not self._temporary:
            ceiling = self._look_at_ceiling(0)
            self.limit = self.disk_share.limit(self.size, 0, self._count_all, ceiling, OtherJobs())
        if tier.in_memory:
            self.size = self.limit

    def _claim_directory(self) -> None:
        place = self._wanted.path
        if self._wanted.is_temporary:
            self._give_up_temporary_place()
            self._temporary = TemporaryPlace(self._wanted)
            place = self._temporary.path
        if self.is_public:
            self._home_path, self._datasets_digest = place / PUBLIC_HOME, PUBLIC_DIGEST
            for each in (place, self._home_path):
                with suppress(FileExistsError):
                    each.mkdir()
                    each.chmod(0o755)
            self._home = os.open(self._home_path, AS_DIRECTORY)
        else:
            self._home_path, self._home = open_private(place)
        self.directory = StoreDirectory.claim(
            self._home, self._home_path, self._datasets_digest, self._datasets
        )
        self.state.directory = self.directory.descriptor
        if self.is_public and not self.directory.path.name.endswith("-0"):
            self.directory.remove()
            raise CannotCacheError("something else is being staged into it")

    def recreate(self) -> None:
        """Makes our directory again, if somebody has deleted it or a part of it."""
        with self._lock:
            if not self.has_ended and not self.directory.is_whole():
                # Other threads may still be using the old descriptors, so those stay open.
                self.directory.unlock()
                self._claim_directory()
                self.state.ledger = open_ledger(self.directory)

    def remove_if_empty(self) -> None:
        """Deletes an empty directory at the job's end. A temporary tier goes whatever it holds."""
        with self._lock:
            self.has_ended = True
            if self.directory.is_empty():
                self.directory.remove()
            self._give_up_temporary_place()

    def _give_up_temporary_place(self) -> None:
        if self._temporary:
            self._temporary.give_up()

    def _check_timestamps(self) -> None:
        """Refuses a disk that rounds times, since every digit of a copy's mtime is its identity."""
        os.utime(LABEL, ns=(1, 1), dir_fd=self.directory.descriptor)
        kept = os.stat(LABEL, dir_fd=self.directory.descriptor).st_mtime_ns
        os.utime(LABEL, dir_fd=self.directory.descriptor)
        if kept != 1:
            raise CannotCacheError("its file system does not keep times to the nanosecond")

    def _largest_size(self) -> int:
        disk = os.statvfs(self._home)
        return int(self._wanted.share * disk.f_blocks * disk.f_frsize) or self._wanted.size

    def _count_all(self) -> int:
        """Returns what ended jobs have left, without reading a ledger."""
        held = self.directory.size()
        for directory in self.other_stores():
            with suppress(OSError), directory.if_idle() as idle:
                held += directory.size() if idle else 0
            directory.close()
        return held

    def limit_now(self, others: OtherJobs) -> int:
        ceiling = self._look_at_ceiling(used := int(self.state.used))
        return self.disk_share.limit(self.size, used, lambda: self.held, ceiling, others)

    def _look_at_ceiling(self, used: int) -> int | None:
        """Returns what the site's limit leaves us. It claims a little more than we hold, since we go
        on filling between two looks."""
        if self._share and self._site.cache is not None:
            left = max(self._site.cache - self._share.of_the_others(self._is_ours_and_idle), 0)
            step = self._site.cache // CLAIMS
            self._share.say(max(min(left, (used // max(step, 1) + 2) * step), used))
            self.ceiling = left
        return self.ceiling

    def _is_ours_and_idle(self, path: Path) -> bool:
        if path.parent != self._home_path or not DIRECTORY_NAME.fullmatch(path.name):
            return False
        with suppress(OSError), closing(StoreDirectory(self._home, path)) as directory:
            return directory.try_lock()
        return False

    def lasting_limit(self) -> int | None:
        if self.is_public or self._temporary:
            return None
        return self.disk_share.lasting_limit(lambda: self.held, self.ceiling)

    def say_what_is_left(self) -> None:
        if self._share:
            with self.leftovers() as leftovers:
                self._share.say(int(self.state.used) + leftovers.size)

    def delete_unused(self) -> None:
        """Deletes expired copies singly: jobs with no dataset keep their directory in use."""
        if self._leftovers and not self.is_public:
            with self.leftovers() as leftovers:
                leftovers.delete_unused(time.time() - self._site.kept_seconds, seconds=0.5)

    def remove_expired(self) -> None:
        for directory in self.other_stores():
            with suppress(OSError), closing(directory), directory.if_idle() as idle:
                if idle and directory.last_used() < time.time() - self._site.kept_seconds:
                    directory.remove()

    def open_spool(self) -> tuple[int, int] | None:
        """Returns a nameless file for bytes that are to become copies, and how many it may hold."""
        with suppress(OSError):
            if not self.in_memory:
                disk = os.statvfs(self._home)
                room = min(self.limit - self.directory.size(), disk.f_bavail * disk.f_frsize // 2)
                return self.directory.open(".", os.O_TMPFILE | os.O_RDWR), room
        return None

    def other_stores(self, known: Sequence[str] = ()) -> list[StoreDirectory]:
        try:
            return list(
                directories_in(self._home, self._home_path, but=[self.directory.path.name, *known])
            )
        except OSError:
            return []

    @contextmanager
    def leftovers(self) -> Iterator[Leftovers]:
        """Yields an earlier job's copies, under the lock. The first call reads the ledger."""
        with self._lock:
            if not self._leftovers:
                self._leftovers = Leftovers(self.directory)
                with suppress(OSError):
                    self.state.ledger = open_ledger(self.directory)
            yield self._leftovers
            if self._has_counted:
                self.state.vacant = self.limit - self._held_by_ended_jobs(self._leftovers)

    def drop_outdated(self) -> None:
        """Deletes what earlier jobs had of the datasets and the finished listing has not claimed."""
        if self.is_public:  # It also has the datasets that were staged before.
            return
        with self.leftovers() as leftovers:
            leftovers.give_way(math.inf)
            self._count_idle_directories(drops_outdated=True)
        self.reserve(0)

    def vouch_for_ledger(self) -> None:
        with self.leftovers() as leftovers:
            is_exact = not (self.state.has_deleted or leftovers.has_deleted or leftovers.has_drafts)
            if is_exact and self.state.ledger >= 0 and (size := leftovers.known_size) is not None:
                self.directory.vouch_for_ledger(self.state.used + size)

    def _count_idle_directories(self, drops_outdated: bool = False) -> None:
        while self._idle:
            self._idle.pop().directory.close()
        for directory in sorted(self.other_stores(), key=StoreDirectory.last_used):
            with suppress(OSError), directory.if_idle() as idle:
                is_outdated = (
                    directory.datasets_digest == self._datasets_digest
                    and directory.format < STORE_FORMAT
                )
                if idle and ((drops_outdated and is_outdated) or directory.is_empty()):
                    directory.remove()
                elif idle:
                    self._idle.append(_Idle(directory, directory.size(), directory.copies()))
                    continue
            directory.close()
        self._has_counted = True

    def count_ended_jobs_again(self) -> None:
        """Has their copies counted afresh when room is next needed, since one more has ended."""
        with self._lock:
            self._has_counted, self.state.vacant = False, 0

    def _held_by_ended_jobs(self, leftovers: Leftovers) -> int:
        if not self._has_counted:
            self._count_idle_directories()
        return leftovers.size + sum(idle.size for idle in self._idle)

    @property
    def held(self) -> int:
        """Returns the room taken by this job's copies, and by what ended jobs left."""
        with self.leftovers() as leftovers:
            return int(self.state.used) + self._held_by_ended_jobs(leftovers)

    def resize(self, limit: int) -> None:
        """Sets the limit, and deletes ended jobs' copies to fit. Placement evicts this job's own."""
        with self._lock:
            self.limit = limit
            self.make_way(self.held - limit)

    def reserve(self, cost: int, is_a_link: bool = False) -> bool:
        """Takes space for a copy, and returns whether it could. Nothing gives way for a link."""
        deadline = time.monotonic() + EVICTION_SECONDS
        while not pump.take_space(self.state, cost, self.size):
            # Room is promised before an evicted unit's last fills have ended and given theirs back.
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        if self.state.used > self.state.vacant and not is_a_link:
            with self._lock:
                if (excess := self.held - self.limit) > 0:
                    # With some slack, the next small fills need not come here.
                    self.make_way(excess + min(self.limit >> 10, LARGEST_SLACK))
        return True

    def release(self, cost: int) -> None:
        pump.return_space(self.state, cost)

    def make_way(self, excess: int) -> bool:
        """Deletes that much of what ended jobs left, oldest first. Returns whether there was any."""
        with self.leftovers() as leftovers:
            had_any = bool(self._held_by_ended_jobs(leftovers))
            while excess > 0 and self._idle:
                excess -= self._shrink_oldest(excess)
            leftovers.give_way(excess)
            return had_any

    def _shrink_oldest(self, excess: int) -> int:
        oldest, freed = self._idle[0], 0
        with suppress(OSError), oldest.directory.if_idle() as idle:
            if idle:
                for name, size in oldest.copies:
                    oldest.directory.unlink(name)
                    freed += size
                    if excess <= freed < oldest.size:
                        oldest.size -= freed
                        return freed
                oldest.directory.remove()
        self._idle.popleft().directory.close()
        return oldest.size


def open_tiers(settings: Settings, warn: Warn) -> list[OpenTier]:
    """Returns the tiers that can be used, and warns of the others."""
    datasets, tiers = [dataset.name for dataset in settings.datasets], []
    datasets_digest = digest(sorted(datasets), settings.include, settings.exclude)
    fallback = "going on without " + ("it" if len(settings.tiers) > 1 else "a disk on this node")
    for wanted in settings.tiers:
        try:
            tiers.append(
                tier := OpenTier(
                    wanted, datasets_digest, datasets or [NOTHING_NAMED], settings.site
                )
            )
        except (OSError, CannotCacheError) as error:
            cause = error.strerror if isinstance(error, OSError) and error.strerror else error
            warn(f"cannot cache in {wanted.name}: {cause}", fallback=fallback)
            continue
        if tier.limit >= 0.9 * wanted.size:
            continue
        room = f"only {format_size(tier.limit)} of the {format_size(wanted.size)}"
        if (
            tier.ceiling is not None
            and settings.site.cache is not None
            and tier.ceiling <= tier.limit
        ):
            warn(
                f"{tier.name} gets {room} that it could take: {settings.site.file} allows "
                f"{format_size(settings.site.cache)} for all users of this node"
            )
        elif wanted.is_temporary:
            warn(
                f"this node has no disk and no user namespaces, and {wanted.path} can spare {room} "
                "of memory for copies; the rest holds only large files, while they are recent: "
                f"make {wanted.path} larger, or give --cache"
            )
        elif not wanted.is_unsized:
            warn(f"{tier.name} has room for {room} asked for", tier.name)
    return tiers
