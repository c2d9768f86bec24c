"""How much of the job's memory milkweed may take."""

from milkweed.base.memory_limits import memory_limit

WINDOW_SHARE = 16  # the window's pages count against the job, whose own needs come first
LARGEST_WINDOW = 4 << 30  # forty shards of 100 MiB: a larger window gains nothing


def default_memory() -> int:
    return min(memory_limit() // WINDOW_SHARE, LARGEST_WINDOW)
