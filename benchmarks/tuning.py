"""Times a job with and without each piece of tuning. One that gains under 10% should be deleted.

    python benchmarks/tuning.py [pages] [window]

Needs what moosefs.py does, and FUSE.
"""

import statistics
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from moosefs import epochs, limited_moose, make, milkweed
from rig import new_cluster, publish, slow_source
from testbed import close_all, patching_the_agent

ROUNDS = 3
NO_WINDOW_TRIAL = """
    from milkweed.reading.policy import trials
    trials.WindowTrial.pays = True
"""
NO_HUGE_PAGES = "import ctypes; ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)"  # PR_SET_THP_DISABLE
NO_NAMESPACES = ["unshare", "--map-root-user", "sh", "-c"]
NO_NAMESPACES += ['echo 0 >/proc/sys/user/max_user_namespaces && exec "$@"', "-"]


class Mirror(NamedTuple):
    path: Path

    def on(self, node):
        return []


@contextmanager
def mirror(kinds):
    with new_cluster() as cluster:
        for kind in kinds:
            make(cluster.folder / kind, kind)
        with slow_source(cluster.folder) as (path, _):
            yield Mirror(path)


def row(piece, case, ours, other):
    ratios = [other() / ours() for _ in range(ROUNDS)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return {
        "piece": piece,
        "case": case,
        "time without it": round(statistics.median(ratios), 2),
        "range": spread,
    }


def window_trial():
    """Yields the time of a later epoch, on nodes that have room for a tenth of the images."""
    for name, open_source in [("the mirror", mirror), ("MooseFS", limited_moose)]:
        with open_source(["images"]) as source:

            def seconds(patch, source=source):
                return epochs(source, "images", partial(milkweed, size="11M", patch=patch))[1]

            without = partial(seconds, NO_WINDOW_TRIAL)
            yield row("window", f"images on {name}", partial(seconds, None), without)


def shards_from_a_peer(before, patch):
    """Returns the seconds of an epoch that checks each shard. No source takes part in it."""
    with new_cluster() as cluster:
        make(data := cluster.folder / "data", "shards")
        env = patching_the_agent(cluster, patch) if patch else {}
        holder = cluster.puppet(data, 0, 2, options=["--strict"])
        options = ["--strict", "--memory", "32M"]
        reader = cluster.puppet(data, 1, 2, "0", options, before, env=env)
        holder("epoch()"), reader("epoch(), epoch()")
        started = time.perf_counter()
        reader("[epoch() for _ in range(5)]")
        seconds = time.perf_counter() - started
        close_all([holder, reader])
        return seconds


def large_pages():
    without = partial(shards_from_a_peer, NO_NAMESPACES, NO_HUGE_PAGES)
    for case, before in [("with a private tmpfs", []), ("without user namespaces", NO_NAMESPACES)]:
        yield row("pages", case, partial(shards_from_a_peer, before, None), without)


if __name__ == "__main__":
    pieces = {"pages": large_pages, "window": window_trial}
    rows = [each for name in sys.argv[1:] or pieces for each in pieces[name]()]
    publish("tuning", rows, "case", "time without it", "piece")
