"""What a program's reads of a stream say of those to come. No I/O.

One read says little: a buffer of 128 KiB, or of Lustre's 4 MiB, makes the smallest sample look large.
"""

from milkweed.abi.layout import CHUNK_SIZE, SMALL_FILE, Request, Run

MOST_AHEAD = 4  # chunks


def scans_a_shard(run: Run, size: int) -> bool:
    """Whether to load all of it. Going by bytes alone, that at most doubles what the program reads."""
    keeps_going = run.calls >= 4 and run.bytes >= max(SMALL_FILE // 2, size // 32)
    return bool(keeps_going or 2 * run.bytes >= size)


def run_before(request: Request) -> Run:
    """As it was up to the range that is asked for."""
    run = request.run
    return Run(max(run.calls - 1, 0), max(run.bytes - request.length - run.bytes_to_come, 0))


def scans_a_chunk(request: Request, is_virtual: bool) -> bool:
    run = request.run
    if is_virtual:  # where each small request crosses the network
        return bool(run.calls > 1 or not run.bytes_last_time or 2 * request.length >= CHUNK_SIZE)
    return bool(2 * (run.bytes if run.calls >= 3 else request.length) >= CHUNK_SIZE)


def chunks_ahead(run: Run) -> int:
    """A reader that has sought is taken to go as far as last time, and then a little further."""
    if not run.bytes_last_time:
        likely = run.bytes
    elif run.bytes <= run.bytes_last_time:
        likely = run.bytes_last_time - run.bytes
    else:
        likely = run.bytes // 8
    return int(min(-(-run.bytes_to_come // CHUNK_SIZE) + likely // CHUNK_SIZE, MOST_AHEAD))
