"""Two bets on how the job reads, each checked now and then against what it does. No I/O."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from milkweed.abi.layout import SMALL_FILE, WINDOW_SAMPLE, ShortcutState
from milkweed.reading.plan import Facts, Need

FIRST_ALLOWANCE, MOST_ALLOWANCE = 64 << 20, 16 << 30  # bytes of shards loaded between two checks
FEWEST_SHARDS = 16  # in an allowance; larger ones are streamed from the first
WINDOW_TRIAL = 64  # the latest sampled reads, of which
WINDOW_PAYS = 0.2  # this share must have found their copy there
WASTED_IN_A_ROW = 16  # of larger pieces, for which a rarer hit is worth the way


class ShardTrial:
    """A job that opens a shard for each sample must not pay for the whole shard each time. We see
    no reads on a copy, so now and then shards are streamed, until one is read through."""

    def __init__(self, shortcuts: ShortcutState) -> None:
        """The pump counts its own loads in `shortcuts`."""
        self._shortcuts = shortcuts
        self._allowance = shortcuts.shard_allowance = FIRST_ALLOWANCE

    def may_load(self, size: int) -> bool:
        return self._shortcuts.shard_allowance > 0 and FEWEST_SHARDS * size <= self._allowance

    def count_load(self, size: int) -> None:
        self._shortcuts.shard_allowance -= size

    def saw_one_read_whole(self, size: int) -> None:
        if not self.may_load(size):
            wanted = max(4 * self._allowance, FEWEST_SHARDS * size)
            self._allowance = self._shortcuts.shard_allowance = min(wanted, MOST_ALLOWANCE)


class WindowTrial:
    """What has no holder goes by way of an arbiter's window only while other nodes find it there."""

    def __init__(self, is_in_window: Callable[[Any], bool]) -> None:
        self._is_in_window = is_in_window
        self._hits: deque[bool] = deque(maxlen=WINDOW_TRIAL)  # of small files
        self._unshared: dict[Hashable, bool] = {}  # larger ones, for which a late node may yet come
        self._wasted_in_a_row = 0

    @staticmethod
    def samples(piece: int) -> bool:
        """The shim asks for these even under `Shortcut.POOL_FULL`."""
        return piece % WINDOW_SAMPLE == 0

    def observe(self, facts: Facts, copy: Hashable, hit: bool) -> bool:
        """Of a read into this node's window. Returns whether it counts."""
        if not facts.has_peers or not (facts.is_arbiter or facts.need == Need.AS_ARBITER):
            return False
        if facts.size >= SMALL_FILE:
            self._count_those_that_have_left()
            if hit:
                self._wasted_in_a_row = 0
                self._unshared.pop(copy, None)
            else:
                self._wasted_in_a_row += self._unshared.pop(copy, False)  # it has come again
                self._unshared[copy] = True
            return True
        if facts.is_sample:
            self._hits.append(hit)
        return facts.is_sample

    def _count_those_that_have_left(self) -> None:
        for copy in list(self._unshared):  # oldest first
            if self._is_in_window(copy):
                return
            self._wasted_in_a_row += self._unshared.pop(copy, False)

    def pays(self, size: int) -> bool:
        if size >= SMALL_FILE:
            return self._wasted_in_a_row < WASTED_IN_A_ROW
        trials = len(self._hits)
        return trials < WINDOW_TRIAL // 8 or self._hits.count(True) >= WINDOW_PAYS * trials
