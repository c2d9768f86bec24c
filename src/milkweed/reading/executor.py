"""Carries out the plan of a read, a step at a time. A failure is a new fact, and it plans again.

Invariants:
- No lock is held from one step to the next.
- A step is in `tried` once it has begun. Only a new search for the holder takes any out, and a read
  has MOST_SEARCHES of those, within PATIENCE_SECONDS.
"""

import errno
import logging
import os
import time
from dataclasses import dataclass
from functools import partial

from milkweed.abi import pump
from milkweed.abi.layout import (
    CHUNK_SIZE,
    Op,
    Origin,
    Request,
    Run,
    Status,
    Want,
)
from milkweed.abi.transfer_errors import SourceError, TransferError
from milkweed.base.files import write_fully
from milkweed.catalog import HEAD_SIZE, Catalog, Weights, is_weights_by_content
from milkweed.errors import Warn, warn_of_fault
from milkweed.pool import NOBODY, PeerLostError, Peers, Placer, Served
from milkweed.reading.mappings import Mappings
from milkweed.reading.plan import (
    SLOW_TO_LOAD,
    Facts,
    Fault,
    Holder,
    Need,
    Step,
    plan_read,
    reason_to_prefer_source,
)
from milkweed.reading.policy.trials import WindowTrial
from milkweed.reading.prefetch import Prefetch
from milkweed.reading.shortcuts import Shortcuts
from milkweed.reading.source_reader import SourceReader
from milkweed.reading.trials import Trials
from milkweed.reading.whole_copies import WholeCopies
from milkweed.sources import END_SIZE
from milkweed.store import Copies, Copy, TierFailedError, Window, Writer, nameless_copy, stand_in

# A read spends this long in all on lost nodes. Waiting for the source does not count.
PATIENCE_SECONDS = 4.5
MOST_SEARCHES = 4
CHUNKS_AHEAD = 4
ENDINGS = {
    Step.SOURCE_IS_QUICKER: Status.SLOWER,
    Step.LEAVE_IN_MEMORY: Status.IN_MEMORY,
    Step.STREAM: Status.STREAM,
    Step.POOL_FULL: Status.FULL,
    Step.PASS_THROUGH: Status.REFUSED,
    Step.CHANGED: Status.CHANGED,
    Step.NOT_THE_HOLDER: Status.MOVED,
}
log = logging.getLogger(__name__)


@dataclass(slots=True)
class Read:
    request: Request
    piece: int
    unit: int
    facts: Facts
    deadline: float
    holder: int = NOBODY  # the node, once `facts.holder` is known
    searches: int = 0
    has_lost_a_peer: bool = False


class Executor:
    def __init__(
        self,
        catalog: Catalog,
        placer: Placer,
        copies: Copies,
        peers: Peers,
        window: Window,
        source: SourceReader,
        most_mapped: int,
        warn: Warn,
    ) -> None:
        self._catalog, self._placer, self._peers, self._warn = catalog, placer, peers, warn
        self._copies, self._window, self._source = copies, window, source
        self.shortcuts = Shortcuts(catalog, copies, window, source, peers)
        self.trials, self.weights = Trials(self.shortcuts), Weights(catalog)
        peers.on_window_result = self.trials.follow_result
        self.prefetch = Prefetch(
            catalog,
            source,
            placer,
            copies,
            peers,
            window,
            self.read_piece,
            self.shortcuts.queued_ahead,
        )
        self._recognised: dict[int, bool] = {}  # by whole piece: whether it is weights
        keep = partial(self.read_piece, Need.KEEP)
        self.whole_copies = WholeCopies(catalog, placer, copies, self.weights, keep, warn)
        self._mappings = Mappings(catalog, self.whole_copies, most_mapped)

    def read_piece(self, need: Need, piece: int) -> Served:
        """Reads a piece for this agent itself."""
        return self.carry_out(self.begin(need, Request(piece=piece)))

    # The loop

    def begin(self, need: Need, request: Request) -> Read:
        catalog, piece = self._catalog, request.piece
        unit = catalog.unit_of(piece)
        facts = Facts(
            need,
            catalog.size_of(piece),
            is_whole_huge_file=catalog.is_whole_huge_file(piece),
            is_virtual=self._source.is_virtual(piece),
            is_cacheable=catalog.is_cacheable(piece),
            has_peers=self._placer.has_peers,
            is_fetching=self._peers.is_fetching(piece),
            is_sample=WindowTrial.samples(piece),
        )
        if facts.size >= SLOW_TO_LOAD and need in (Need.RANGE, Need.SCAN, Need.AS_HOLDER):
            is_an_end = (
                request.offset + request.length <= END_SIZE
                or request.offset >= facts.size - END_SIZE
            )
            facts.is_an_early_end = is_an_end and self._copies.is_locked(piece)
        if facts.is_whole_huge_file:
            facts.is_weights = self._recognised.get(piece)
            facts.may_duplicate = self._placer.may_duplicate(piece)
        return Read(request, piece, unit, facts, time.monotonic() + PATIENCE_SECONDS)

    def carry_out(self, read: Read) -> Served:
        while (step := plan_read(self._look_again(read))) not in ENDINGS:
            read.facts.tried.add(step)
            try:
                if served := self._do(step, read):
                    self._count_if_bypassed(read, served)
                    return served
            except (PeerLostError, TransferError, TierFailedError, OSError) as failure:
                self._learn_from(failure, step, read)
        if step == Step.LEAVE_IN_MEMORY:
            self._publish_shortcut(read)
        if step == Step.NOT_THE_HOLDER and not read.facts.is_fetching:
            self._placer.disown(read.unit)
        return Served(ENDINGS[step])

    def _count_if_bypassed(self, read: Read, served: Served) -> None:
        """Counts a read that we chose to make at the source. The shim counts only the program's own."""
        facts = read.facts
        if (
            served.origin == Origin.SOURCE
            and (reason := reason_to_prefer_source(facts)) is not None
        ):
            is_a_range = Step.SOURCE_TO_NAMELESS in facts.tried and read.request.op == Op.READ
            size = read.request.length if is_a_range else facts.size
            pump.count_chosen_bypass(self._catalog.session, reason, size)

    def _look_again(self, read: Read) -> Facts:
        """Refreshes the facts that other threads can change."""
        facts, piece = read.facts, read.piece
        facts.has_changed = self._catalog.has_changed(piece)
        facts.has_copy, facts.is_verified = self._copies.has(piece), self._copies.is_ready(piece)
        facts.is_in_window = self._window.has(piece)
        facts.has_room = self._placer.has_room(read.unit)
        self.trials.inform(facts)
        source = self._source
        # One packed file alone costs far more.
        facts.peers_are_slower = source.pace.peers_are_slower and not source.is_packed(piece)
        facts.source_is_in_memory = source.residence.is_in_memory
        facts.wants_source_timed = source.wants_timing
        if facts.need >= Need.AS_HOLDER or facts.holder == Holder.HERE:
            facts.holder = Holder.HERE if self._placer.is_holder(read.unit) else Holder.UNKNOWN
        return facts

    def _do(self, step: Step, read: Read) -> Served | None:
        piece = read.piece
        match step:
            case Step.FIND_HOLDER:
                self._find_holder(read)
            case Step.OPEN_COPY:
                return _served(self._copies.open(piece, bool(read.request.flags & Want.RECHECKED)))
            case Step.OPEN_WINDOW:
                return _served(self._window.open(piece))
            case Step.OPEN_ENDS if (descriptor := self._source.open_ends(piece)) is not None:
                return Served(Status.OK, descriptor, Origin.SOURCE)
            case Step.SOURCE_TO_TIER:
                if read.facts.need != Need.AHEAD and self._source.is_packed(piece):
                    self.prefetch.packed.await_group(read.unit)
                is_for_a_peer = read.facts.need >= Need.AS_HOLDER
                copy = self._copies.fill(piece, self._from_source(read), is_for_a_peer)
                return _served(copy, Origin.SOURCE)
            case Step.PEER_TO_TIER:
                write = self._from_peer(read, read.holder)
                return _served(self._copies.fill(piece, write), Origin.PEER)
            case Step.PEER_TO_WINDOW:
                write = self._from_peer(read, read.holder)
                return _served(self._fill_window(read, write), Origin.PEER)
            case Step.ARBITER_TO_WINDOW:
                write = self._from_peer(
                    read, self._placer.window_arbiter(read.unit), Want.AS_ARBITER
                )
                return _served(self._fill_window(read, write), Origin.PEER)
            case Step.SOURCE_TO_WINDOW:
                copy = self._fill_window(read, self._from_source(read))
                if copy:
                    self.trials.count_window_read(read.facts, hit=not copy.is_new)
                return _served(copy, Origin.SOURCE)
            case Step.SOURCE_TO_NAMELESS:
                return self._read_into_nameless(read, Origin.SOURCE)
            case Step.PEER_TO_NAMELESS:
                return self._read_into_nameless(read, Origin.PEER)
            case Step.RECOGNISE:
                read.facts.is_weights = self._recognise(piece)
            case Step.COPY_WHILE_MAPPED:
                has_room = self._placer.could_keep_whole(piece)
                if has_room and (interest := self._mappings.interest_file_for(piece)) is not None:
                    return Served(Status.COMING, interest)
            case Step.START_WHOLE_COPY:
                self.whole_copies.start(piece)
            case Step.AWAIT_WHOLE_COPY:
                return _served(self.whole_copies.wait_for(piece), Origin.SOURCE)
            case Step.CHUNKS_TO_NAMELESS:
                return _served(self._gather_into_nameless(piece), Origin.SOURCE)
            case Step.STAND_IN:
                return Served(Status.STREAM, stand_in(self._catalog, piece), Origin.SOURCE)
        return None

    def _learn_from(self, failure: Exception, step: Step, read: Read) -> None:
        facts = read.facts
        match failure:
            case PeerLostError():
                read.has_lost_a_peer = True
                self._search_again(read, has_time=time.monotonic() < read.deadline - 1)
            case TransferError(status=Status.STRANGER) if step == Step.ARBITER_TO_WINDOW:
                pass  # it has another version
            case TransferError(status=Status.MOVED | Status.STRANGER):
                self._placer.forget_holder(read.unit, read.holder)
                self._search_again(read)
            case TransferError(status=Status.CHANGED):
                entry = self._catalog.entry_of(read.piece)
                log.info("%r has changed since its survey", self._catalog.path_of(entry))
                self._catalog.mark_as_outdated(entry)
            case TransferError(status=Status.FULL):
                # If not, the arbiter's window is.
                facts.holder_is_full = facts.holder == Holder.PEER
            case TierFailedError(tier=tier):
                self._placer.drop(read.unit, failed_tier=tier)
                self._search_again(read)
            case SourceError(cause=cause):
                self._warn(f"cannot read the source: {cause}", "source")
                facts.fault = Fault.SOURCE
            case _:
                if isinstance(failure, OSError) and facts.need != Need.AHEAD:
                    warn_of_fault(self._warn, failure)
                log.info("%s failed for piece %d: %r", step.name, read.piece, failure)
                facts.fault = Fault.CACHE

    def _search_again(self, read: Read, has_time: bool = True) -> None:
        read.facts.holder = Holder.UNKNOWN
        read.facts.holder_is_full = False
        read.facts.tried.clear()
        if not has_time:
            read.facts.fault = Fault.CACHE

    # The steps

    def _find_holder(self, read: Read) -> None:
        facts, unit, me = read.facts, read.unit, self._peers.me
        read.searches += 1
        [holder] = self._placer.locate([unit], read.deadline - time.monotonic())
        if holder is None or read.searches > MOST_SEARCHES:
            facts.fault = Fault.CACHE
            return
        read.holder = holder
        if holder == me:
            facts.holder = Holder.HERE
            self.prefetch.rest_of_unit(read.piece)
        elif holder == NOBODY:
            facts.holder, facts.is_arbiter = Holder.NOBODY, self._placer.window_arbiter(unit) == me
        else:
            facts.holder = Holder.PEER
            if read.has_lost_a_peer:
                self._peers.check(holder)  # quicker than a second full silence
            self._placer.reserve_spare(unit)
        if not facts.is_whole_huge_file:
            self._publish_shortcut(read)

    def publish_if_held(self, read: Read) -> None:
        """Lets the pump fill the rest of a pinned unit for peers by itself."""
        if self._placer.is_holder(read.unit):
            self._publish_shortcut(read)

    def _publish_shortcut(self, read: Read) -> None:
        self.shortcuts.publish(read.piece, self._look_again(read), read.holder)

    def _recognise(self, whole: int) -> bool | None:
        """Returns whether a file is weights, by its name or else by its first bytes, from the pool."""
        if (is_weights := self.weights.by_name(whole)) is None:
            head = Request(piece=self._catalog.chunks_from(whole).start, length=HEAD_SIZE)
            served = self.carry_out(self.begin(Need.RANGE, head))
            if served.descriptor < 0:
                return None
            with open(served.descriptor, "rb", buffering=0) as file:
                content = os.pread(file.fileno(), HEAD_SIZE, -served.starts_at)
            is_weights = is_weights_by_content(content)
        self._recognised[whole] = is_weights
        return is_weights

    def _gather_into_nameless(self, whole: int) -> Copy | None:
        """Returns None if neither memory nor a disk has the room."""
        size, write = self._catalog.size_of(whole), partial(self._write_chunks, whole)
        try:
            return nameless_copy(self._catalog, whole, size, write)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        return None

    def _write_chunks(self, whole: int, to: int, at: int) -> int:
        """Writes all of a huge file, which comes through the pool. It needs no checksum."""
        for chunk in self._catalog.chunks_from(whole):
            run = Run(CHUNKS_AHEAD, CHUNKS_AHEAD * CHUNK_SIZE)
            wanted = Request(Op.READ, piece=chunk, length=self._catalog.size_of(chunk), run=run)
            pump.look_ahead(wanted)
            if (served := self.carry_out(self.begin(Need.SCAN, wanted))).descriptor < 0:
                raise TransferError(served.status)
            with open(served.descriptor, "rb") as file:
                file.seek(-served.starts_at)
                write_fully(to, file.read(wanted.length), at + self._catalog.start_of(chunk))
        return 0

    def _from_source(self, read: Read) -> Writer:
        return partial(self._source.read_piece, read.piece)

    def _from_peer(self, read: Read, node: int, flags: int = 0) -> Writer:
        wanted = Request(flags=flags, piece=read.piece, length=read.facts.size)
        return partial(self._peers.fetch, node, self._catalog.view, wanted)

    def _fill_window(self, read: Read, write: Writer) -> Copy | None:
        facts = read.facts
        self.trials.count_load(facts)
        with self._copies.locked(read.piece):
            copy = self._window.fill(read.piece, write)
        is_a_scan = facts.need == Need.SCAN and not self._catalog.is_chunk(read.piece)
        if copy and is_a_scan and not facts.is_virtual:
            self.trials.scanned_in_window.add(read.piece)
        return copy

    def _read_into_nameless(self, read: Read, origin: Origin) -> Served:
        """Reads a piece into a nameless file; of a streamed file, only the range that was asked for."""
        piece, start, size = read.piece, 0, read.facts.size
        if read.facts.need in (Need.RANGE, Need.SCAN):
            start, size = read.request.offset, read.request.length
        write: Writer = partial(self._source.read_range, piece, start, size)
        if origin == Origin.PEER:
            wanted = Request(piece=piece, offset=start, length=size)
            write = partial(self._peers.fetch, read.holder, self._catalog.view, wanted)
        elif size == read.facts.size:
            write = self._from_source(read)
        copy = nameless_copy(self._catalog, piece, size, write)
        return Served(Status.OK, copy.descriptor, origin, copy.checksum, start)


def _served(copy: Copy | None, origin_if_new: Origin = Origin.NODE) -> Served | None:
    if not copy:
        return None
    origin = origin_if_new if copy.is_new else Origin.NODE
    return Served(Status.OK, copy.descriptor, origin, copy.checksum, -copy.offset)
