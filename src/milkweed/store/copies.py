"""The job's copies on disk: making, opening, verifying and deleting them.

Invariants, which native/pump/store.c and fill.c keep too:
- Shims read `copy_tiers` with no lock. It is set after a copy is whole, and cleared before the copy
  is unlinked.
- Only the thread that has a piece's lock makes or verifies its copy.
- A copy lies on the tier where placement has reserved room for its unit. Placement may take that
  room back at any time, so whoever makes a copy looks again afterwards.
- Where a huge file has room as a whole, its chunks are written inside that: see whole_drafts.py.
"""

import ctypes
import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milkweed.abi import pump
from milkweed.abi.layout import COPY_NAME_SIZE, STORE_FORMAT, UNVERIFIED, Request, Store, Work
from milkweed.abi.transfer_errors import TransferError
from milkweed.catalog import Catalog
from milkweed.errors import OUT_OF_DESCRIPTORS, OUT_OF_ROOM, Warn
from milkweed.store.other_stores import OtherStores
from milkweed.store.public import PublicTier, are_readable_by_all, open_to_all
from milkweed.store.tier import OpenTier
from milkweed.store.waypoints import Waypoints
from milkweed.store.whole_drafts import SOUND, WholeDrafts, name_of_draft

# It writes into a descriptor at an offset, and returns the checksum.
Writer = Callable[[int, int], int]
WORTH_A_TURN = 16 << 20  # Jobs that want a file of this size at once make only one copy of it.


class Copy(NamedTuple):
    descriptor: int  # Whoever gets it must close it.
    checksum: int
    is_new: bool = False  # written just now, rather than found on this node
    offset: int = 0  # of the piece, in the descriptor


class TierFailedError(Exception):
    """The disk takes no more, whatever its limit says."""

    def __init__(self, tier: int | None) -> None:
        self.tier = tier  # None for the public one, which has lost a copy


class Copies:
    def __init__(
        self,
        tiers: Sequence[OpenTier],
        catalog: Catalog,
        warn: Warn,
        public: PublicTier | None = None,
    ) -> None:
        """The public tier is counted after the others."""
        self._public = public
        self._tiers, self._catalog, self._warn = tiers, catalog, warn
        # Placement's table, by unit, as `Store.reserved`. It is only read here.
        self.reserved = catalog.tables.take_scratch()
        self._reserved = self.reserved.data  # a memoryview is quicker to index than an array
        self._copy_tiers = catalog.tables.whole("copy_tiers").data
        self._locked = catalog.tables.take_scratch().data
        self.store = Store(ctypes.pointer(catalog.view))
        self.store.locked, self.store.reserved = map(pump.as_bytes, (self._locked, self._reserved))
        for index, tier in enumerate(tiers):
            self.store.tiers[index] = ctypes.pointer(tier.state)
            catalog.show_tier_to_shims(index, tier.directory.path)
        if public:
            self.store.tiers[len(tiers)] = ctypes.pointer(public.state)
            catalog.show_tier_to_shims(len(tiers), public.directory.path)
            catalog.places.public_tier, catalog.places.public_owner = len(tiers) + 1, public.owner
        self._waypoints = Waypoints(tiers, catalog)
        self._whole_drafts = WholeDrafts(tiers, catalog, self.store, self._waypoints)
        self._inside = self._whole_drafts.inside.data
        self.other_stores = OtherStores(tiers, catalog, self.store)
        catalog.copy_tiers[:] = 0  # a dead agent's are found again by their records

    # Pieces that are new to the catalog

    def find_copies(self, pieces: range) -> NDArray[np.uint8]:
        """Returns the tier where this job or another has a copy of each, counted from 1; or 0."""
        pump.inherit_copies(self.store, pieces.start, pieces.stop)
        if self._public:
            self._claim_public(self._public, pieces)
        for index in range(len(self._tiers)):
            self._claim_leftovers(index, pieces)
        self.other_stores.look_for(pieces)
        ours = self._catalog.copy_tiers[pieces.start : pieces.stop] % UNVERIFIED
        for whole in filter(pieces.__contains__, self._catalog.huge_files):
            if (tier := self._tier_of(whole)) is not None:
                ours[whole - pieces.start] = tier + 1
        return np.where(ours, ours, self.other_stores.tiers_of(pieces))

    def _claim_public(self, public: PublicTier, pieces: range) -> None:
        catalog, (found, checksums, have_files) = self._catalog, public.claim(self._catalog, pieces)
        catalog.checksums[found] = checksums
        catalog.copy_tiers[found[have_files]] = len(self._tiers) + 1
        for whole in filter(pieces.__contains__, catalog.huge_files):
            self._follow_whole(whole)

    def open_to_all(self) -> int:
        """Opens what the site has staged to all users. Returns how many copies were not for all."""
        private = 0
        for index, tier in enumerate(self._tiers):
            if tier.is_public:
                pieces = np.flatnonzero(self._catalog.copy_tiers % UNVERIFIED == index + 1)
                is_open = are_readable_by_all(self._catalog, pieces)
                private += sum(map(self.delete, pieces[~is_open].tolist()))
                open_to_all(tier, self._catalog, pieces[is_open])
        return private

    def _claim_leftovers(self, index: int, pieces: range) -> None:
        catalog, tier = self._catalog, self._tiers[index]
        wholes = list(filter(pieces.__contains__, catalog.huge_files))
        with tier.leftovers() as leftovers:
            found, checksums, have_files = leftovers.claim(catalog, pieces)
            here = found[have_files].astype(np.uint32)
            leftovers.count_as_claimed(
                cost := pump.cost_of_copies(catalog.view, here.ctypes.data, len(here))
            )
            tier.release(-cost)
            catalog.checksums[found], catalog.copy_tiers[here] = checksums, (index + 1) | UNVERIFIED
            drafts = [
                whole
                for whole in wholes
                if self._tier_of(whole) is None
                and leftovers.claim_draft(name_of_draft(catalog, whole))
            ]
        inside = found[~have_files]
        for whole in drafts:
            first, end = inside.searchsorted([catalog.chunks_from(whole).start, whole])
            self._whole_drafts.resume(whole, index, inside[first:end].tolist())
        for whole in wholes:
            if self._copy_tiers[whole]:
                self._whole_drafts.start_over(whole)

    def chunks_inside(self, pieces: range) -> NDArray[np.intp]:
        """Returns the chunks that lie inside whole copies, finished or not."""
        return pieces.start + np.flatnonzero(
            self._whole_drafts.inside[pieces.start : pieces.stop] != 0
        )

    def fit_reservations(self, pieces: range) -> None:
        """Deletes what has no room, and links what ended jobs have before their copies give way."""
        rows = slice(pieces.start, pieces.stop)
        reserved = self.reserved[self._catalog.pieces["unit"][rows]]
        ours = self._catalog.copy_tiers[rows] % UNVERIFIED
        is_evicted = (ours != 0) & (ours != reserved) & (ours <= len(self._tiers))
        for piece in (pieces.start + np.flatnonzero(is_evicted)).tolist():
            self.delete(piece)
        for whole in filter(pieces.__contains__, self._catalog.huge_files):
            self._delete_if_evicted(whole)
        # Backwards, so that a whole copy comes before its chunks.
        for piece in reversed(self.other_stores.of_ended_jobs(pieces)):
            if (tier := self._reserved_tier(piece)) is not None and not self.has(piece):
                self._link(piece, tier, is_of_an_ended_job=True)

    def finish(self) -> None:
        """Vouches for each ledger that names just the copies that are there, at the job's end."""
        catalog, tiers = self._catalog, self._catalog.copy_tiers
        is_half_made = any(
            self._whole_drafts.tier_of_draft(whole) is not None
            or (tiers[whole] and tiers[catalog.chunks_from(whole).start : whole].any())
            for whole in catalog.huge_files
        )
        if not is_half_made and 1 not in self._locked[: len(tiers)].tobytes():
            for tier in self._tiers:
                tier.vouch_for_ledger()

    # Questions

    def has(self, piece: int) -> bool:
        return bool(self._copy_tiers[piece] or self._inside[piece])

    def has_own_file(self, piece: int) -> bool:
        return bool(self._copy_tiers[piece])

    def is_ready(self, piece: int) -> bool:
        return 0 < self._copy_tiers[piece] < UNVERIFIED or self._inside[piece] == SOUND

    def is_locked(self, piece: int) -> bool:
        return bool(self._locked[piece])

    def is_in_doubt(self, wanted: Request, descriptor: int, base: int) -> bool:
        """Returns whether a range must wait for a test of all its piece, which starts at `base`."""
        piece = wanted.piece
        if wanted.length == self._catalog.size_of(piece) or not self.is_ready(piece):
            return False  # the asker tests a whole piece, and a draft has no checksum yet
        host = piece if self.has_own_file(piece) else self._catalog.chunks_from(piece).stop
        tier = self._tier_of(host)
        if tier == len(self._tiers):  # we cannot keep waypoints in the public tier
            return False
        return tier is None or not self._waypoints.fit(wanted, tier, descriptor, base)

    def _tier_of(self, piece: int) -> int | None:
        number = self._copy_tiers[piece] % UNVERIFIED
        return number - 1 if number else self._whole_drafts.tier_of_draft(piece)

    def _reserved_tier(self, piece: int) -> int | None:
        number = self._reserved[self._catalog.unit_of(piece)]
        return number - 1 if number else None

    # Opening

    @contextmanager
    def locked(self, piece: int) -> Iterator[None]:
        if not pump.try_lock_piece(self.store, piece):
            pump.lock_piece(self.store, piece)
        try:
            yield
        finally:
            pump.unlock_piece(self.store, piece)

    def open(self, piece: int, recheck: bool = False) -> Copy | None:
        """Returns a copy that is known to be good, or None. A bad one is deleted."""
        if not self.has(piece):
            return None
        with self.locked(piece):
            return self._open(piece, recheck)

    def _open(self, piece: int, recheck: bool = False, is_new: bool = False) -> Copy | None:
        if not (number := self._copy_tiers[piece]):
            return self._open_inside(piece, recheck, is_new) if self._inside[piece] else None
        tier, was_ready = number % UNVERIFIED - 1, number < UNVERIFIED
        descriptor: int = pump.open_any_copy(self._catalog.view, piece)
        if descriptor < 0 and (error := pump.last_error()).errno in OUT_OF_DESCRIPTORS:
            raise error
        if descriptor >= 0:
            if (self.is_ready(piece) and not recheck) or self._verify(piece, descriptor):
                return Copy(descriptor, int(self._catalog.checksums[piece]), is_new)
            os.close(descriptor)
        if self.delete(piece) and was_ready:
            self._tell_of_loss(tier, "deleted or damaged")
        return None

    def _open_inside(self, chunk: int, recheck: bool, is_new: bool) -> Copy | None:
        whole = self._catalog.chunks_from(chunk).stop
        tier, was_ready = self._tier_of(whole), self.is_ready(whole)
        try:
            descriptor = self._whole_drafts.open(whole)
        except OSError as error:
            if error.errno in OUT_OF_DESCRIPTORS:
                raise
            self.delete(whole)
            if tier is not None:
                self._tell_of_loss(tier, "deleted or damaged")
            return None
        is_sound = self._inside[chunk] == SOUND and not recheck
        if not is_sound and not self._whole_drafts.verify_chunk(chunk, descriptor):
            os.close(descriptor)
            if not (copy := self.open(whole, recheck=was_ready)):
                return None
            descriptor = copy.descriptor
        checksum = int(self._catalog.checksums[chunk])
        return Copy(descriptor, checksum, is_new, self._catalog.start_of(chunk))

    def _tell_of_loss(self, index: int, how: str) -> None:
        tier = self._tiers[index] if index < len(self._tiers) else self._public
        if tier and not any(each.has_ended for each in self._tiers):
            self._warn(f"copies in {tier.name} were {how}; fetching them again", "lost copies")

    def _verify(self, piece: int, descriptor: int) -> bool:
        if self._catalog.is_whole_huge_file(piece):
            is_sound = self._whole_drafts.verify_whole(piece, descriptor)
        else:
            try:
                with self._waypoints.taking(piece, self._tier_of(piece)):
                    checksum = pump.checksum_of_file(descriptor, self._catalog.size_of(piece))
            except TransferError:
                return False
            is_sound = checksum == int(self._catalog.checksums[piece])
        if is_sound:
            pump.seal_copy(self._catalog.view, descriptor)
        return is_sound and bool(pump.set_verified(self.store, piece))

    # Making

    def fill(self, piece: int, write: Writer, is_for_a_peer: bool = False) -> Copy | None:
        """Opens the copy, first linking or writing it if need be. Returns None if it has no room.

        Raises TierFailedError, and whatever `write` does.
        """
        # A peer must not wait for a turn, since it may be the other job on this node that has it.
        with nullcontext() if is_for_a_peer else self.turn_to_make(piece), self.locked(piece):
            if copy := self._open_or_link(piece):
                return copy
            self._make(piece, write)
            if not is_for_a_peer and (tier := self._tier_for_a_turn(piece)) is not None:
                self.other_stores.look(afresh=True)
                if self.other_stores.has(piece, tier) and self.delete(piece):
                    self._link(piece, tier)  # the peer that sent it is on this very node
            return self._open(piece, is_new=True)

    def turn_to_make(self, piece: int) -> AbstractContextManager[None]:
        """Returns a context in which none of the user's other jobs begins a copy of a large piece."""
        tier = self._tier_for_a_turn(piece)
        return nullcontext() if tier is None else self.other_stores.turn_to_make(piece, tier)

    def _tier_for_a_turn(self, piece: int) -> int | None:
        tier = self._reserved_tier(piece) if self._catalog.size_of(piece) >= WORTH_A_TURN else None
        return None if tier == len(self._tiers) else tier

    def open_or_link(self, piece: int) -> Copy | None:
        with self.locked(piece):
            return self._open_or_link(piece)

    def _open_or_link(self, piece: int) -> Copy | None:
        if copy := self._open(piece):
            return copy
        self.other_stores.look()
        tier = self._reserved_tier(piece)
        return self._open(piece) if tier is not None and self._link(piece, tier) else None

    def move_inside(self, chunk: int) -> None:
        """Moves a chunk into the whole copy. Its file goes first, as both may not fit."""
        with self.locked(chunk):
            if self._inside[chunk]:
                self.delete(chunk)
            if not self._copy_tiers[chunk] or not (own := self._open(chunk)):
                return

            def write(to: int, at: int) -> int:
                size, unused = self._catalog.size_of(chunk), ctypes.c_uint64()
                pump.raise_for(
                    pump.copy_range(own.descriptor, 0, size, to, at, ctypes.byref(unused))
                )
                return own.checksum

            try:
                self.delete(chunk)
                self._make(chunk, write)
            finally:
                os.close(own.descriptor)

    def fill_from_source(self, pieces: range, work: Work) -> int:
        """Has the pump copy small files. Returns the first piece that it left to `fill`."""
        return int(pump.fill_from_source(self.store, pieces.start, pieces.stop, work))

    def _make(self, piece: int, write: Writer) -> None:
        host = self._host_of(piece)
        if (index := self._reserved_tier(host)) is None:
            return
        if index == len(self._tiers):
            raise TierFailedError(None)

        def write_with_waypoints(to: int, at: int) -> int:
            with self._waypoints.taking(piece, index):
                return write(to, at)

        way = self._write if host == piece else self._whole_drafts.write
        attempt = partial(way, piece, index, write_with_waypoints)
        tier, cost = self._tiers[index], pump.cost_of_copy(self._catalog.view, piece)
        if not tier.reserve(cost):
            return
        try:
            try:
                is_kept = attempt()
            except OSError as error:
                if not self._mend(index, error, cost):
                    raise
                is_kept = attempt()
        except BaseException as error:
            tier.release(cost)
            if not isinstance(error, OSError) or error.errno in OUT_OF_DESCRIPTORS:
                raise
            if not tier.has_ended:
                cause = f"cannot write to {tier.name} ({error.strerror})"
                self._warn(f"{cause}: keeping what is there", tier.name)
            raise TierFailedError(index) from None
        if not is_kept:
            tier.release(cost)
        self._delete_if_evicted(host)

    def _host_of(self, piece: int) -> int:
        """Returns the piece whose file is to hold this one."""
        if not self._catalog.is_chunk(piece):
            return piece
        whole = self._catalog.chunks_from(piece).stop
        return piece if self._reserved_tier(whole) is None else whole

    def _write(self, piece: int, tier: int, write: Writer) -> bool:
        draft = pump.checked(pump.begin_draft(self.store, piece, tier))
        try:
            checksum = write(draft, 0)
        except BaseException:
            pump.discard_draft(self.store, piece, tier, draft)
            raise
        pump.checked(pump.publish_draft(self.store, piece, tier, draft, checksum))
        return True

    def _mend(self, index: int, error: OSError, cost: int) -> bool:
        """Tries to cure a failed write. Returns whether another try may succeed."""
        tier = self._tiers[index]
        if error.errno in OUT_OF_ROOM:
            return tier.make_way(max(4 * cost, tier.size // 16))
        if error.errno != errno.ENOENT:
            return False
        self._tell_of_loss(index, "deleted")
        tier.recreate()
        self._catalog.show_tier_to_shims(index, tier.directory.path)
        return True

    def _link(self, piece: int, index: int, is_of_an_ended_job: bool = False) -> bool:
        """Links another job's copy, which costs the disk nothing. Returns whether that worked."""
        if not (found := self.other_stores.take(piece, index)):
            return False
        (theirs, checksum), tier, view = found, self._tiers[index], self._catalog.view
        buffer = ctypes.create_string_buffer(COPY_NAME_SIZE)
        old, new = (
            pump.name_of_copy(view, piece, f, buffer) for f in (theirs.format, STORE_FORMAT)
        )
        if self._catalog.is_whole_huge_file(piece) and os.access(
            old, os.F_OK, dir_fd=theirs.descriptor
        ):
            self.delete(piece)  # our draft, for its space
        if not tier.reserve(cost := pump.cost_of_copy(view, piece), is_of_an_ended_job):
            return False
        try:
            ours = tier.directory.descriptor
            os.link(old, new, src_dir_fd=theirs.descriptor, dst_dir_fd=ours, follow_symlinks=False)
        except OSError:
            tier.release(cost)
            return False
        if self._catalog.is_whole_huge_file(piece):  # A chunk can then be verified by itself.
            for chunk in self._catalog.chunks_from(piece):
                if known := self.other_stores.take(chunk, index):
                    pump.record_checksum(self.store, chunk, known[1], index)
        pump.record_copy(self.store, piece, checksum, index, False)
        self._follow_whole(piece)
        self._delete_if_evicted(piece)
        return True

    # Deleting

    def delete(self, piece: int) -> bool:
        """Deletes the piece's copy. Returns whether there was one."""
        had_one = bool(pump.delete_copy(self.store, piece))
        self._follow_whole(piece)
        return had_one

    def _follow_whole(self, piece: int) -> None:
        if self._catalog.is_whole_huge_file(piece):
            self._whole_drafts.start_over(piece)

    def evict(self, units: list[int]) -> None:
        """Deletes the copies of units that have lost their room, unless they have got another."""
        for unit in np.array(units)[~self._catalog.pooled[units]].tolist():
            self._delete_if_evicted(self._catalog.pieces_of(unit).start)
        pump.evict_units(self.store, (ctypes.c_uint32 * len(units))(*units), len(units))

    def _delete_if_evicted(self, piece: int) -> None:
        if self._tier_of(piece) not in (None, len(self._tiers), self._reserved_tier(piece)):
            self.delete(piece)
