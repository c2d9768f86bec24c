"""Times a job with and without each piece of tuning. One that gains under 10% should be deleted.

    python benchmarks/tuning.py [pages] [throttle] [window]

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
NO_THROTTLE = """
    from milkweed.reading.policy import throttle
    throttle.AT_FIRST, throttle.Climber.observe = 32, lambda *_: None
"""
NO_WINDOW_TRIAL = """
    from milkweed.reading.policy import trials
    trials.WindowTrial.pays = lambda *_: True
"""
NO_HUGE_PAGES = "import ctypes; ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)"  # PR_SET_THP_DISABLE
NO_NAMESPACES = ["unshare", "--map-root-user", "sh", "-c"]
NO_NAMESPACES += ['echo 0 >/proc/sys/user/max_user_namespaces && exec "$@"', "-"]
# What is taken away, a node's room, and which epoch that should show in.
PIECES = {"throttle": (NO_THROTTLE, "2G", 0), "window": (NO_WINDOW_TRIAL, "11M", 1)}
KINDS = ["images", "shards"]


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


def on_a_source(pieces):
    for name, open_source in [("the mirror", mirror), ("MooseFS", limited_moose)]:
        with open_source(KINDS) as source:
            for piece, kind in ((piece, kind) for piece in pieces for kind in KINDS):
                patch, size, epoch = PIECES[piece]

                def seconds(patch, kind=kind, size=size, epoch=epoch, source=source):
                    return epochs(source, kind, partial(milkweed, size=size, patch=patch))[epoch]

                yield row(
                    piece, f"{kind} on {name}", partial(seconds, None), partial(seconds, patch)
                )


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
    chosen = sys.argv[1:] or ["pages", *PIECES]
    rows = [*large_pages()] if "pages" in chosen else []
    if pieces := [piece for piece in PIECES if piece in chosen]:
        rows += on_a_source(pieces)
    publish("tuning", rows, "case", "time without it", "piece")
