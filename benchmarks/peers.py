"""Measures reads from a peer by a node that has no room, and looks for a thread that limits them.

    python benchmarks/peers.py [WORD...]

A WORD picks the rows that have it in their name. A node could get at most its rate here, divided by
the share of the time in which the busiest thread ran.
"""

import os
import statistics
import sys
import time
from pathlib import Path

from rig import new_cluster, publish
from testbed import KIB, MIB, close_all, make_dataset

SECONDS, ROUNDS, READERS = 1.0, 5, 8
KINDS = {  # the files, their size, the size of a read, and whether reads go to random places
    "110 KB images": (3000, 110 * KIB, MIB, False),
    "1.5 MiB clips": (200, 1536 * KIB, MIB, False),
    "8 MiB shards": (64, 8 * MIB, 256 * KIB, False),
    "a huge file, in order": (1, 400 * MIB, 256 * KIB, False),
    "110 KB samples of a huge file": (1, 400 * MIB, 110 * KIB, True),
}
READING = """
    import itertools, random
    from concurrent.futures import ThreadPoolExecutor

    def reads(size, is_random, reader, readers):
        paths, dice = sorted(map(str, Path(D).glob("*/*"))), random.Random(reader)
        buffers, place = [mmap.mmap(-1, size)], reader / readers
        for path in itertools.cycle(dice.sample(paths, len(paths))):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                length = os.fstat(descriptor).st_size
                while is_random:
                    yield os.preadv(descriptor, buffers, dice.randrange(length - size))
                os.lseek(descriptor, int(place * length) if len(paths) == 1 else 0, os.SEEK_SET)
                while count := os.readv(descriptor, buffers):
                    yield count
                place = 0
            finally:
                os.close(descriptor)

    def rate(size, is_random, seconds, readers=1):
        def read(reader):
            counts = reads(size, is_random, reader, readers)
            return sum(itertools.takewhile(lambda _: time.monotonic() < end, counts))
        end = time.monotonic() + seconds
        with ThreadPoolExecutor(readers) as threads:
            return sum(threads.map(read, range(readers))) / seconds / 1e9
"""


def seconds_by_thread(agents):
    threads = (thread for agent in agents for thread in Path(f"/proc/{agent}/task").iterdir())
    return {each.name: int((each / "schedstat").read_text().split()[0]) / 1e9 for each in threads}


class Pair:
    def __init__(self, cluster, count, size, *reading, options=(), **more):
        data = make_dataset(cluster.folder / "data", count, size, 500)
        time.sleep(0.1)
        options = ["--strict", "--memory", "256M", *options]
        if count > 1:
            options += ["--memory", "32M"]  # so that the window does not hold them
        self.nodes = [
            cluster.puppet(data, node, 2, room, options, **more)
            for node, room in enumerate(["1G", "0"])
        ]
        for node in self.nodes:
            node("await_cache(); epoch()")
        self.nodes[1](READING)
        self._reading = reading
        self.rate(2 * SECONDS, READERS)

    def rate(self, seconds=SECONDS, readers=1):
        return self.nodes[1](f"rate(*{self._reading}, {seconds}, {readers})")

    def with_many_readers(self):
        """Returns their rate, the busiest thread's share of the time, and all threads' together."""
        agents = [node.process.agent() for node in self.nodes]
        before, began = seconds_by_thread(agents), time.monotonic()
        rate = self.rate(3 * SECONDS, READERS)
        after, seconds = seconds_by_thread(agents), time.monotonic() - began
        shares = [(after[name] - before.get(name, 0)) / seconds for name in after]
        return rate, max(shares), sum(shares)


def measure(name, shards):
    with new_cluster() as cluster:
        pair = shards if "shards" in name else Pair(cluster, *KINDS[name])
        rounds = [(pair.rate(), shards.rate()) for _ in range(ROUNDS)]
        rate, busiest, total = pair.with_many_readers()
        if pair is not shards:
            close_all(pair.nodes)
            assert not cluster.stats(1)["bytes_from_source"]
    return {
        "from a peer": name,
        "one reader, GB/s": round(statistics.median(ours for ours, _ in rounds), 2),
        "against shards": round(statistics.median(ours / theirs for ours, theirs in rounds), 2),
        f"{READERS} readers, GB/s": round(rate, 2),
        "busiest thread": f"{busiest:.0%}",
        "agents' CPU s/GB": round(total / rate, 2),
        "cores": len(os.sched_getaffinity(0)),
    }


if __name__ == "__main__":
    with new_cluster() as cluster:
        shards = Pair(cluster, *KINDS["8 MiB shards"])
        names = [name for name in KINDS if any(word in name for word in sys.argv[1:] or [""])]
        rows = [measure(name, shards) for name in names]
    publish("peers", rows, "from a peer", "one reader, GB/s", "cores")
