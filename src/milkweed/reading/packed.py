"""Fills the units of archives.

A unit comes in one read. Some belong to a group, such as all that lies between two seek points of a
compressed tar. The holder of a group's first unit reads the group for the whole pool, in order and
as far as anybody has asked, and the holder of each other unit fetches that from it.

Invariant: nobody waits for a group while holding a piece's lock, which its reader may need.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, takewhile

from milkweed.abi.layout import Request, Want
from milkweed.abi.transfer_errors import TransferError
from milkweed.catalog import Catalog
from milkweed.pool import PeerLostError, Peers, Placer
from milkweed.pool.messages import ReadGroup, TakeFromGroup
from milkweed.sources import Identity
from milkweed.sources.combined import Sources
from milkweed.store import Copies, TierFailedError

LOCATING_SECONDS = 4.5
STEP = 32 << 20  # This many bytes of a group are placed and read at a time.
LOOK_SECONDS = 0.02


@dataclass
class _Group:
    units: list[int]
    done: int = 0  # how many of them this node has read, if it is the reader
    lock: threading.Lock = field(default_factory=threading.Lock)


class PackedUnits:
    def __init__(
        self,
        catalog: Catalog,
        sources: Sources,
        placer: Placer,
        copies: Copies,
        peers: Peers,
        fill_each: Callable[[range], None],
    ) -> None:
        self._catalog, self._sources, self._placer = catalog, sources, placer
        self._copies, self._peers, self._fill_each = copies, peers, fill_each
        self._groups: dict[int, tuple[_Group, int]] = {}  # by unit, with its index there

    def fill(self, unit: int) -> None:
        self.await_group(unit)
        self._fill_here([unit])

    def await_group(self, unit: int) -> None:
        """Has the group's reader bring a unit that this node holds, which may fail."""
        for is_again in (False, True):  # the reader may have passed it while another node held it
            if not self._placer.is_holder(unit) or not self._is_lacking(unit):
                return
            if self._is_spooled(unit) or not (found := self._group_of(unit)):
                return
            [reader] = self._placer.locate(found[0].units[:1], LOCATING_SECONDS)
            if reader and reader != self._peers.me:
                self._peers.ask_once(reader, ReadGroup(self._key_of(unit), is_again))
            else:
                self._read_through(*found, is_again)

    def hear(self, message: ReadGroup | TakeFromGroup) -> None:
        if isinstance(message, TakeFromGroup):
            for unit in map(self._catalog.unit_with_key, message.keys):
                if unit is not None and self._placer.is_holder(unit):
                    self._take(unit, message.sender)
            return
        unit = self._catalog.unit_with_key(message.key)
        if unit is not None and (found := self._group_of(unit)):
            self._read_through(*found, message.is_again)

    def _read_through(self, group: _Group, index: int, is_again: bool) -> None:
        if is_again:
            with group.lock:
                group.done = 0 if group.done > index else group.done
        while group.done <= index:
            # Whoever has the lock may go on far beyond our unit.
            if group.lock.acquire(timeout=LOOK_SECONDS):
                try:
                    if group.done <= index:
                        self._read_further(group)
                finally:
                    group.lock.release()

    def _read_further(self, group: _Group) -> None:
        units, cost = list[int](), 0
        while cost < STEP and (index := group.done + len(units)) < len(group.units):
            units.append(group.units[index])
            cost += int(self._catalog.units["cost"][units[-1]])
        holders = dict(zip(units, self._placer.locate(units, LOCATING_SECONDS), strict=True))
        for holder, run in groupby(units, holders.get):
            theirs = list(run)
            if holder == self._peers.me:
                self._fill_here(theirs)
            elif holder:
                with self._together(theirs):
                    order = TakeFromGroup(self._peers.me, list(map(self._key_of, theirs)))
                    self._peers.ask_once(holder, order)
            group.done += len(theirs)

    def _fill_here(self, units: list[int]) -> None:
        if lacking := list(filter(self._is_lacking, units)):
            with self._together(lacking):
                for unit in lacking:
                    self._fill_each(self._catalog.pieces_of(unit))

    def _take(self, unit: int, reader: int) -> None:
        if self._is_spooled(unit):
            return self._fill_each(self._catalog.pieces_of(unit))
        try:
            for piece in self._catalog.pieces_of(unit):
                if not self._copies.has(piece):
                    size = self._catalog.size_of(piece)
                    wanted = Request(flags=Want.AS_GROUP_READER, piece=piece, length=size)
                    write = partial(self._peers.fetch, reader, self._catalog.view, wanted)
                    with suppress(TransferError):
                        if copy := self._copies.fill(piece, write):
                            os.close(copy.descriptor)
        except TierFailedError as failure:
            self._placer.drop(unit, failed_tier=failure.tier)
        except PeerLostError:
            pass  # whoever needs the unit reads it from the source

    def _group_of(self, unit: int) -> tuple[_Group, int] | None:
        if unit not in self._groups:
            file, chunk_start = self._start_of(unit)
            source = self._sources.packed(file.path)
            if not source or not (is_in_it := source.group_of(file, chunk_start)):
                return None

            def belongs(other: int) -> bool:
                file, chunk_start = self._start_of(other)
                return self._sources.packed(file.path) is source and is_in_it(file, chunk_start)

            def adjacent(side: range) -> Iterator[int]:
                return takewhile(belongs, filter(self._catalog.pooled.__getitem__, side))

            before = list(adjacent(range(unit - 1, -1, -1)))
            after = adjacent(range(unit + 1, len(self._catalog.pooled)))
            group = _Group([*reversed(before), unit, *after])
            group = self._groups.setdefault(group.units[0], (group, 0))[0]  # threads may race here
            self._groups.update({each: (group, index) for index, each in enumerate(group.units)})
        return self._groups.get(unit)

    def _start_of(self, unit: int) -> tuple[Identity, int | None]:
        """Returns the unit's first file, and where in that it starts if it is a chunk."""
        catalog, piece = self._catalog, self._catalog.pieces_of(unit).start
        start = catalog.start_of(piece) if catalog.is_chunk(piece) else None
        return catalog.identity_of(catalog.entry_of(piece)), start

    def _together(self, units: Sequence[int]) -> AbstractContextManager[None]:
        """Returns a context in which the first read of any of these units brings them all."""
        catalog = self._catalog
        first, last = catalog.ends_of(units[0])[0], catalog.ends_of(units[-1])[1]
        has_chunks = any(catalog.is_chunk(catalog.pieces_of(unit).start) for unit in units)
        source = None if has_chunks or first == last else self._sources.packed(first.path)
        return source.together(first, last) if source else nullcontext()

    def _is_lacking(self, unit: int) -> bool:
        return not all(map(self._copies.has, self._catalog.pieces_of(unit)))

    def _is_spooled(self, unit: int) -> bool:
        first, last = self._catalog.ends_of(unit)
        return bool((source := self._sources.packed(first.path)) and source.is_spooled(first, last))

    def _key_of(self, unit: int) -> int:
        return int(self._catalog.units["key"][unit])
