"""Whole copies of huge files, which grow a chunk at a time in a sparse draft.

A chunk that is *inside* lies in the draft or in the finished copy, and needs no copy of its own.

Invariants:
- A chunk is written or verified under its own lock. `_lock` guards the rest, and is never held
  while content moves.
- A draft takes the space of the chunks inside it. It is published when the last one is sound.
- Each chunk has its record in the ledger, by which the next job resumes the draft.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from milkweed.abi import pump
from milkweed.abi.layout import COPY_NAME_SIZE, STORE_FORMAT, UNVERIFIED, Store
from milkweed.base.threads import Workers
from milkweed.catalog import Catalog
from milkweed.store.tier import OpenTier
from milkweed.store.waypoints import Waypoints

ABSENT, DOUBTFUL, SOUND = 0, 1, 2
UNREADABLE = 1  # This stands for a checksum, as 0 does for one that is not known.
VERIFIERS = 8


def name_of_draft(catalog: Catalog, whole: int) -> str:
    buffer = ctypes.create_string_buffer(COPY_NAME_SIZE)
    return f"{pump.name_of_copy(catalog.view, whole, STORE_FORMAT, buffer).decode()}.part"


@dataclass(eq=False)
class _Draft:
    tier: int
    cost: int = 0
    writers: int = 0
    mtime: int = 0  # when it last had no writer


class WholeDrafts:
    def __init__(
        self, tiers: Sequence[OpenTier], catalog: Catalog, store: Store, waypoints: Waypoints
    ) -> None:
        self._tiers, self._catalog, self._store = tiers, catalog, store
        self._waypoints = waypoints
        self.inside = catalog.tables.take_scratch()  # by chunk
        self._drafts: dict[int, _Draft] = {}  # by whole piece
        self._lock, self._verifiers = threading.RLock(), Workers(VERIFIERS)

    def tier_of_draft(self, whole: int) -> int | None:
        draft = self._drafts.get(whole)
        return draft.tier if draft else None

    def resume(self, whole: int, tier: int, chunks: Sequence[int]) -> None:
        """Takes over an earlier job's draft."""
        self._drafts[whole] = draft = _Draft(tier, sum(map(self._cost_of, chunks)))
        self._tiers[tier].release(-draft.cost)
        for chunk in chunks:
            self.inside[chunk] = DOUBTFUL

    def start_over(self, whole: int) -> None:
        """Deletes the draft, as when the finished copy has come by other means, or gone."""
        with self._lock:
            if draft := self._drafts.pop(whole, None):
                pump.discard_draft(self._store, whole, draft.tier, -1)
                self._tiers[draft.tier].state.has_deleted = True
                self._tiers[draft.tier].release(draft.cost)
            self._mark_all(whole, DOUBTFUL if self._catalog.copy_tiers[whole] else ABSENT)

    def open(self, whole: int) -> int:
        """Opens the draft or the finished copy, to read."""
        with self._lock:
            if draft := self._drafts.get(whole):
                return self._open_draft(whole, draft, os.O_RDONLY)
            return pump.checked(pump.open_any_copy(self._catalog.view, whole))

    def _open_draft(self, whole: int, draft: _Draft, flags: int) -> int:
        directory = self._tiers[draft.tier].directory
        descriptor = directory.open(name_of_draft(self._catalog, whole), flags)
        mtime = os.fstat(descriptor).st_mtime_ns
        if not draft.writers and mtime != draft.mtime:  # somebody else has written to it
            chunks, draft.mtime = self._chunks_of(whole), mtime
            self.inside[chunks] = self.inside[chunks].clip(max=DOUBTFUL)
        return descriptor

    # Growing

    def write(self, chunk: int, tier: int, write: Callable[[int, int], int]) -> bool:
        """Writes a chunk. Returns whether it is inside, and so has taken the caller's space."""
        whole = self._catalog.chunks_from(chunk).stop
        with self._lock:
            if self._catalog.copy_tiers[whole]:
                return False
            draft, descriptor = self._open_to_write(whole, tier)
            draft.writers += 1
        try:
            try:
                checksum = write(descriptor, self._catalog.start_of(chunk))
            finally:
                with self._lock:
                    draft.writers, draft.mtime = draft.writers - 1, os.fstat(descriptor).st_mtime_ns
        finally:
            os.close(descriptor)
        with self._lock:
            if self._drafts.get(whole) is not draft:
                return False
            pump.record_checksum(self._store, chunk, checksum, tier)
            draft.cost += self._cost_of(chunk)
            self._add_sound(whole, chunk)
            return True

    def _open_to_write(self, whole: int, tier: int) -> tuple[_Draft, int]:
        if (draft := self._drafts.get(whole)) and draft.tier == tier:
            try:
                return draft, self._open_draft(whole, draft, os.O_RDWR)
            except FileNotFoundError:
                pass
        self.start_over(whole)
        descriptor = pump.checked(pump.begin_draft(self._store, whole, tier))
        self._drafts[whole] = draft = _Draft(tier)
        return draft, descriptor

    def _add_sound(self, whole: int, chunk: int) -> None:
        self.inside[chunk], chunks = SOUND, self._chunks_of(whole)
        draft = self._drafts.get(whole)
        if not draft or (self.inside[chunks] != SOUND).any():
            return
        try:
            descriptor = self._open_draft(whole, draft, os.O_RDWR)
            if DOUBTFUL in self.inside[chunks]:
                return os.close(descriptor)
            checksum = _combined(self._catalog.checksums[chunks].tolist())
            pump.checked(pump.publish_draft(self._store, whole, draft.tier, descriptor, checksum))
        except OSError:
            return self.start_over(whole)
        del self._drafts[whole]
        self._tiers[draft.tier].release(draft.cost - self._cost_of(whole))

    # Verifying

    def verify_chunk(self, chunk: int, descriptor: int) -> bool:
        """Returns whether a chunk is sound. One that fails is no longer inside a draft. In a finished
        copy a failure proves nothing yet, since only the whole's checksum may be known."""
        whole = self._catalog.chunks_from(chunk).stop
        is_sound = self._checksum_of(descriptor, chunk) == int(self._catalog.checksums[chunk])
        with self._lock:
            try:
                current = self.open(whole)
            except OSError:
                return False
            is_current = os.path.sameopenfile(current, descriptor) and self.inside[chunk]
            os.close(current)
            if is_current and is_sound:
                self._add_sound(whole, chunk)
            elif is_current and (draft := self._drafts.get(whole)):
                self.inside[chunk], draft.cost = ABSENT, draft.cost - self._cost_of(chunk)
                self._tiers[draft.tier].release(self._cost_of(chunk))
        return is_sound

    def verify_whole(self, whole: int, descriptor: int) -> bool:
        """Returns whether the copy is sound, and records its chunks' checksums."""
        catalog, chunks = self._catalog, self._catalog.chunks_from(whole)
        found = self._verifiers.map(lambda chunk: self._checksum_of(descriptor, chunk), chunks)
        expected = int(catalog.checksums[whole])
        # A copy that was made in one go has a checksum of its plain content.
        if expected != _combined(found) and expected != self._checksum_of(descriptor, whole):
            return False
        with self._lock:
            if number := int(catalog.copy_tiers[whole]) % UNVERIFIED:
                for chunk, checksum in zip(chunks, found, strict=True):
                    if checksum != int(catalog.checksums[chunk]):
                        pump.record_checksum(self._store, chunk, checksum, number - 1)
                self._mark_all(whole, SOUND)
        return True

    def _checksum_of(self, descriptor: int, piece: int) -> int:
        start, size = self._catalog.start_of(piece), self._catalog.size_of(piece)
        checksum = ctypes.c_uint64()
        whole = self._catalog.chunks_from(piece).stop
        number = int(self._catalog.copy_tiers[whole]) % UNVERIFIED
        tier = number - 1 if number else self.tier_of_draft(whole)
        with self._waypoints.taking(piece, None if piece == whole else tier):
            has_failed = pump.copy_range(descriptor, start, size, -1, 0, ctypes.byref(checksum))
        return UNREADABLE if has_failed else checksum.value

    def _chunks_of(self, whole: int) -> slice:
        return slice(self._catalog.chunks_from(whole).start, whole)

    def _mark_all(self, whole: int, state: int) -> None:
        self.inside[self._chunks_of(whole)] = state

    def _cost_of(self, piece: int) -> int:
        return int(pump.cost_of_copy(self._catalog.view, piece))


def _combined(checksums: list[int]) -> int:
    """Returns a whole copy's checksum from its chunks', so that they need not be read again."""
    return int(pump.checksum_of((ctypes.c_uint64 * len(checksums))(*checksums), 8 * len(checksums)))
