"""Says how much memory this node's copies and listings may take. It does no I/O.

The promise is that a job which stays within PROMISED of its limit lives, if it grows by at most
PROMISED_GROWTH. So we hold only what fits beside such a job, and what we can delete before it is there.
"""

from typing import NamedTuple

# The first is a share of the limit, and the second is in bytes a second.
PROMISED, PROMISED_GROWTH = 0.85, 4 << 30
REACTION_SECONDS = 0.04  # We may take this long to notice that memory is short.
# What deleting costs on busy cores.
SECONDS_A_COPY, SECONDS_A_BYTE = 30e-6, 1 / (2 << 30)
# Programs may hold this share of the limit open or mapped, or at least this much.
HELD_SHARE, LEAST_HELD = 0.09, 16 << 20
# A name takes this much memory while it is being listed, and afterwards.
BYTES_A_NEW_NAME, BYTES_A_NAME = 450, 200
FEWEST_NAMES = 20_000  # This many names may be listed however small the limit is.
OWN_SIZE = 56 << 20  # The agent and `run` take this much before they list anything.
STEPS = 16  # Room is given back and taken again in this many steps.
LEAST_MARGIN = 256 << 20
FASTEST_GROWTH = 64 << 30  # No job grows by more bytes a second, which sets how often to look.
SHORTEST_PAUSE, IDLE_PAUSE, LONGEST_PAUSE = 0.005, 0.1, 1.0
CALM_SECONDS = 5.0  # Room must have been free this long before we take it.


class Usage(NamedTuple):
    """The state of the job's memory, in bytes."""

    left: int  # of the limit
    copies: int
    kept: int = OWN_SIZE  # what we cannot give back: our processes, and copies that programs hold
    copy_size: int = 1 << 20  # on average


def spare_memory(limit: int, kept: int) -> int:
    """Returns what is left beside the largest job that the promise covers."""
    return max(int((1 - PROMISED) * limit) - kept, 0)


def most_held(limit: int, own_size: int) -> int:
    return min(int(HELD_SHARE * limit), max(spare_memory(limit, own_size), LEAST_HELD))


def most_new_names(limit: int, names: int) -> int:
    """Returns how many more may be listed at once, beside so many in the catalog."""
    room = max(spare_memory(limit, OWN_SIZE), FEWEST_NAMES * BYTES_A_NEW_NAME)
    return (room - names * BYTES_A_NAME) // BYTES_A_NEW_NAME


class Allowance:
    def __init__(self, size: int, limit: int) -> None:
        """`size` is all of our room, and `limit` the job's."""
        self._size, self._limit = size, limit
        # This much stays free, for a job that grows beyond the promise.
        self.margin = max(min(size // 2, limit // 8), min(LEAST_MARGIN, limit // 4))
        self.steps = STEPS
        self._calm_since, self._fewest = 0.0, STEPS

    def share_of(self, size: int) -> int:
        return size * self.steps // STEPS

    def update(self, now: float, usage: Usage) -> float:
        """Sets `steps`, and returns how long the next look can wait.

        It goes down one step at a look, so that deleting ends when the job stops growing.
        """
        affordable = self._affordable(usage)
        if (steps := STEPS * affordable // self._size) < self.steps:
            self.steps -= 1
            self._calm_since, self._fewest = now, STEPS
            return 0
        self._fewest = min(self._fewest, steps)
        if now - self._calm_since >= CALM_SECONDS:
            self.steps, self._calm_since, self._fewest = self._fewest, now, STEPS
        shortest = SHORTEST_PAUSE if usage.copies else IDLE_PAUSE
        return min(max(shortest, (affordable - usage.copies) / FASTEST_GROWTH), LONGEST_PAUSE)

    def _affordable(self, usage: Usage) -> int:
        unused, spare = usage.copies + usage.left, spare_memory(self._limit, usage.kept)
        seconds = max((unused - spare) / PROMISED_GROWTH - REACTION_SECONDS, 0)
        deletable = int(seconds / (SECONDS_A_BYTE + SECONDS_A_COPY / max(usage.copy_size, 1)))
        return max(min(unused - self.margin, spare + deletable), 0)
