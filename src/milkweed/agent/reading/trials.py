"""Two bets on how the job reads, each checked now and then against what it does. No I/O."""

from collections import deque

from milkweed.abi.layout import WINDOW_SAMPLE

FIRST_ALLOWANCE, MOST_ALLOWANCE = 64 << 20, 16 << 30  # bytes of shards loaded between two checks
FEWEST_SHARDS = 16  # in an allowance; larger ones are streamed from the first
WINDOW_TRIAL = 64  # the latest sampled reads, of which
WINDOW_PAYS = 0.2  # this share must have found their copy there


class ShardTrial:
    """A job that opens a shard for each sample must not pay for the whole shard each time. We see
    no reads on a copy, so now and then shards are streamed, until one is read through."""

    def __init__(self) -> None:
        self._loaded, self._allowance = 0, FIRST_ALLOWANCE

    def may_load(self, size: int) -> bool:
        return self._loaded < self._allowance and FEWEST_SHARDS * size <= self._allowance

    def count_load(self, size: int) -> None:
        self._loaded += size

    def saw_one_read_whole(self, size: int) -> None:
        if not self.may_load(size):
            wanted = max(4 * self._allowance, FEWEST_SHARDS * size)
            self._loaded, self._allowance = 0, min(wanted, MOST_ALLOWANCE)


class WindowTrial:
    """Small files pass through the window only while nodes read them in step."""

    def __init__(self) -> None:
        self._hits: deque[bool] = deque(maxlen=WINDOW_TRIAL)

    @staticmethod
    def samples(piece: int) -> bool:
        """The shim asks for these even under `Shortcut.POOL_FULL`."""
        return piece % WINDOW_SAMPLE == 0

    def observe(self, hit: bool) -> None:
        self._hits.append(hit)

    def pays(self) -> bool:
        trials = len(self._hits)
        return trials < WINDOW_TRIAL // 8 or self._hits.count(True) >= WINDOW_PAYS * trials
