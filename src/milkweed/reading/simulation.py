"""Plays reads against a whole pool in one process, with the real plan and the real placement.

Steps move no bytes here, and never fail but for lack of room. The shard trial is left out: a shard
that is opened is taken to be read whole.
"""

from collections import Counter, OrderedDict, defaultdict

from milkweed.abi.layout import MOST_IN_WINDOW
from milkweed.pool import NOBODY
from milkweed.pool.simulation import SimulatedPool
from milkweed.reading.plan import Facts, Holder, Need, Step, plan_read
from milkweed.reading.policy.trials import WindowTrial


class _Window:
    def __init__(self, limit: int, most_copies: int) -> None:
        self._limit, self._most_copies, self._used = limit, most_copies, 0
        self._copies: OrderedDict[int, int] = OrderedDict()

    def has(self, piece: int) -> bool:
        return piece in self._copies

    def fill(self, piece: int, size: int) -> bool:
        """Puts the piece in the window. Returns False if there is no room."""
        if self.has(piece):
            self._copies.move_to_end(piece)
        elif size <= self._limit:
            self._copies[piece] = size
            self._used += size
            while self._used > self._limit or len(self._copies) > self._most_copies:
                self._used -= self._copies.popitem(last=False)[1]
        return self.has(piece)


class Simulation:
    def __init__(
        self, pool: SimulatedPool, window: int = 0, most_copies: int = MOST_IN_WINDOW
    ) -> None:
        self._pool, self._trial = pool, WindowTrial()
        # By node
        self._windows = defaultdict[int, _Window](lambda: _Window(window, most_copies))
        self._spare_pieces = defaultdict[int, dict[int, set[int]]](dict)  # by unit
        self._filled_units = defaultdict[int, set[int]](set)
        self.bytes_served = Counter[int]()  # to peers
        self.bytes_from_source = 0

    def read(self, node: int, unit: int, piece: int, size: int, wanted: int) -> None:
        """Plays one read. `size` is the piece's, or 0 if only `wanted` bytes of it are read."""
        holder, placement = self._pool.locate(node, unit), self._pool.nodes[node]
        if holder == node:
            self._fill_pinned(node, unit, piece)
            return
        self._forget_evicted(node)
        has_room = holder != NOBODY and placement.reservations.reserve_spare(unit)
        facts = self._facts(Need.FILE if size else Need.RANGE, node, piece, size or wanted)
        facts.holder = Holder.NOBODY if holder == NOBODY else Holder.PEER
        facts.has_room, facts.has_copy = has_room, self._has_spare(node, unit, piece)
        facts.is_arbiter = holder == NOBODY and placement.window_arbiter(unit) == node
        while not self._do(step := plan_read(facts), facts, node, holder, unit, piece, wanted):
            facts.tried.add(step)

    def _facts(self, need: Need, node: int, piece: int, size: int) -> Facts:
        return Facts(
            need,
            size,
            is_in_window=self._windows[node].has(piece),
            has_peers=len(self._pool.nodes) > 1,
            window_pays=self._trial.pays,
            is_sample=WindowTrial.samples(piece),
        )

    def _do(
        self, step: Step, facts: Facts, node: int, holder: int, unit: int, piece: int, wanted: int
    ) -> bool:
        """Returns whether that ends the read."""
        if step == Step.OPEN_COPY:
            return True
        if step in (
            Step.OPEN_WINDOW,
            Step.PEER_TO_WINDOW,
            Step.ARBITER_TO_WINDOW,
            Step.SOURCE_TO_WINDOW,
        ):
            return self._through_window(step, facts, node, holder, unit, piece)
        if step == Step.PEER_TO_TIER:
            self._spare_pieces[node].setdefault(unit, set()).add(piece)
        if holder == NOBODY:
            self.bytes_from_source += wanted
        else:
            self._fetch(holder, unit, piece, facts.size if step == Step.PEER_TO_TIER else wanted)
        return True

    def _through_window(
        self, step: Step, facts: Facts, node: int, holder: int, unit: int, piece: int
    ) -> bool:
        window = self._windows[node]
        hit = window.has(piece)
        if not window.fill(piece, facts.size):
            return False
        if step == Step.SOURCE_TO_WINDOW:
            self.bytes_from_source += 0 if hit else facts.size
            self._trial.observe(facts, hit)
        elif step == Step.PEER_TO_WINDOW and not hit:
            self._fetch(holder, unit, piece, facts.size)
        elif step == Step.ARBITER_TO_WINDOW and not hit:
            arbiter = self._pool.nodes[node].window_arbiter(unit)
            theirs = self._facts(Need.AS_ARBITER, arbiter, piece, facts.size)
            self._do(plan_read(theirs), theirs, arbiter, holder, unit, piece, facts.size)
            self.bytes_served[arbiter] += facts.size
        return True

    def _fetch(self, holder: int, unit: int, piece: int, size: int) -> None:
        self._fill_pinned(holder, unit, piece)
        self.bytes_served[holder] += size

    def _fill_pinned(self, holder: int, unit: int, piece: int) -> None:
        """Fills a unit at its first read, as prefetch does. A spare of the piece stands for all."""
        self._forget_evicted(holder)
        if unit not in self._filled_units[holder]:
            self._filled_units[holder].add(unit)
            nodes = [holder, *self._pool.nodes[holder].spares_elsewhere.get(unit, ())]
            if not any(self._has_spare(node, unit, piece) for node in nodes):
                self.bytes_from_source += self._pool.units.costs[unit]

    def _has_spare(self, node: int, unit: int, piece: int) -> bool:
        if node not in self._pool.nodes:
            return False
        self._forget_evicted(node)
        return piece in self._spare_pieces[node].get(unit, ())

    def _forget_evicted(self, node: int) -> None:
        for unit in self._pool.nodes[node].reservations.take_evicted():
            self._spare_pieces[node].pop(unit, None)
            self._filled_units[node].discard(unit)
