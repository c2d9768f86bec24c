"""Two bets on how the job reads, each checked now and then against what it does. No I/O."""

from collections import deque

from milkweed.abi.layout import SMALL_FILE, WINDOW_SAMPLE, ShortcutState
from milkweed.reading.plan import Facts, Need

# Between two checks, this many bytes of shards are loaded: at first, and at most.
FIRST_ALLOWANCE, MOST_ALLOWANCE = 64 << 20, 16 << 30
# An allowance must hold this many shards. Larger ones are streamed from the first.
FEWEST_SHARDS = 16
WINDOW_TRIAL = 64  # The trial goes by this many of the latest sampled reads.
WINDOW_PAYS = 0.2  # The window pays if this share of them found their copy there.


class ShardTrial:
    """Decides whether shards are loaded whole. A job that opens a shard for each sample must not pay
    for the whole shard each time. We see no reads on a copy, so now and then shards are streamed,
    until one is read through."""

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
    """Sends small files with no holder through an arbiter's window only while others hit them."""

    def __init__(self) -> None:
        self._hits: deque[bool] = deque(maxlen=WINDOW_TRIAL)

    @staticmethod
    def samples(piece: int) -> bool:
        """Returns whether the piece tries the window in any case. The shim knows the same rule."""
        return piece % WINDOW_SAMPLE == 0

    def observe(self, facts: Facts, hit: bool) -> bool:
        """Takes a read into this node's window, and returns whether it counts."""
        is_shared = facts.has_peers and (facts.is_arbiter or facts.need == Need.AS_ARBITER)
        if counts := is_shared and facts.is_sample and facts.size < SMALL_FILE:
            self._hits.append(hit)
        return counts

    @property
    def pays(self) -> bool:
        trials = len(self._hits)
        return trials < WINDOW_TRIAL // 8 or self._hits.count(True) >= WINDOW_PAYS * trials
