"""milkweed's time over a reference's: a local disk, a bare socket, or no cache at all.

    python benchmarks/goals.py [WORD...]

A WORD picks the rows that have it in their name. Needs FUSE and the `report` extra.
"""

import itertools
import json
import socket
import statistics
import sys
import time
from functools import partial

from rig import new_cluster, parallel_file_system, publish, slow_source
from testbed import KIB, MIB, Puppet, close_all, finish_all, make_dataset, python, workloads

ROUNDS = 3
PASS = """
    def one_pass(root, buffers=[mmap.mmap(-1, 1 << 20)]):
        paths = list(map(str, Path(root).rglob("*.bin")))
        started = time.perf_counter()
        for path in paths:
            descriptor = os.open(path, os.O_RDONLY)
            os.fstat(descriptor)
            while os.readv(descriptor, buffers):
                pass
            os.close(descriptor)
        return time.perf_counter() - started
"""
BARE_SERVER = """
    import os, socket, sys
    connection = socket.socket()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")  # as ours, under BBR
    connection.connect(("127.0.0.1", int(sys.argv[1])))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while path := connection.recv(4096):
        with open(path, "rb", 0) as file:
            connection.sendfile(file)
"""


def in_turns(ours, reference, turns):
    """The machine's speed drifts, so each of our passes is held against the next of the other."""
    return statistics.median(ours() / reference() for _ in range(turns))


def passes_of(puppet, root):
    puppet(PASS)
    return partial(puppet, f"one_pass({str(root)!r})")


def timed(start):
    started = time.perf_counter()
    assert start().popen.wait() == 0
    return time.perf_counter() - started


def against_no_shim(cluster, count, size, inside=True):
    files = make_dataset(cluster.folder / "files", count, size, 500)
    data = files if inside else make_dataset(cluster.folder / "data", 1, size)
    [wrapped], plain = cluster.puppets(data, 1), Puppet(cluster.start)
    wrapped("epoch()")
    ratio = in_turns(passes_of(wrapped, files), passes_of(plain, files), 40)
    close_all([wrapped, plain])
    assert cluster.stats()["reads_from_node"] >= 40 * count * inside
    return ratio


def later_job(cluster):
    """Each pass is a new job's first."""
    data, plain = (
        make_dataset(cluster.folder / "data", 20_000, 16 * KIB, 500),
        Puppet(cluster.start),
    )

    def first_pass():
        [wrapped] = cluster.puppets(data, 1)
        seconds = passes_of(wrapped, data)()
        close_all([wrapped])
        return seconds

    time.sleep(0.1)
    first_pass()
    return in_turns(first_pass, passes_of(plain, data), 5)


def against_a_socket(cluster, count, size, room="0"):
    """With room, only the first pass comes from the peer."""
    data = make_dataset(cluster.folder / "data", count, size, 500)
    time.sleep(0.1)
    cluster.node(data, workloads(data, 1)[0]).finish()
    holder = cluster.puppet(data, 0, 2)
    reader = cluster.puppet(data, 1, 2, room, options=["--memory", "32M"])
    holder("await_cache() or epoch()")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        cluster.start(python(BARE_SERVER, listener.getsockname()[1]))
        connection = listener.accept()[0]
    paths, content = list(map(bytes, data.rglob("*.bin"))), bytearray(size)

    def bare_pass():
        started = time.perf_counter()
        for path in paths:
            connection.send(path)
            connection.recv_into(content, size, socket.MSG_WAITALL)
        return time.perf_counter() - started

    with connection:
        ratio = in_turns(passes_of(reader, data), bare_pass, turns := 7 if room == "0" else 1)
    close_all([holder, reader])
    assert cluster.stats(1)["bytes_from_peers"] >= 0.85 * turns * count * size
    return ratio


def against_no_cache(cluster, count, size, nodes, order, epochs=1):
    data, room = make_dataset(cluster.folder / "data", count, size, 500), count * size * 1.2 / nodes

    def job(start):
        with slow_source(data, mib_per_s=100) as (source, _):
            commands = enumerate(workloads(source, nodes, "--order", order, "--epochs", epochs))
            outputs = finish_all([start(source, command, rank) for rank, command in commands])
        return max(sum(json.loads(output)) for output in outputs)

    ours = job(partial(cluster.node, nodes=nodes, size=f"{room / MIB:.0f}M"))
    return ours / job(lambda _source, command, _rank: cluster.start(command))


def sizing(cluster):
    data = make_dataset(cluster.folder / "data", 10_000, 16, 500)
    with slow_source(data) as (source, _):
        ours = timed(lambda: cluster.node(source, ["du", "-s", source]))
    with slow_source(data) as (source, _):
        return ours / timed(lambda: cluster.start(["du", "-s", source]))


def scans(cluster, *node_counts, options=()):
    """For each job, on nodes of its own: the seconds until it has a catalog, and has ended."""
    data, seconds = make_dataset(cluster.folder / "data", 20_000, 16, 500), []
    options, nodes = ["--strict", "--pool", cluster.folder / "pool", *options], itertools.count()
    time.sleep(3)  # the source's times are whole seconds
    with parallel_file_system(data, sum(node_counts), 8000, 0) as source:
        for count in node_counts:
            started = time.perf_counter()
            ours = itertools.islice(nodes, count)
            finish_all(
                [
                    cluster.node(source.path, ["true"], n, count, "1G", options, source.on(n))
                    for n in ours
                ]
            )
            seconds.append(time.perf_counter() - started)
    return seconds[1] / seconds[0]


def first_bytes(cluster):
    data = make_dataset(cluster.folder / "data", 1, 100 * MIB)
    with slow_source(data, mib_per_s=10) as (source, _):
        [puppet] = cluster.puppets(source, 1)
        started = time.perf_counter()
        puppet("len(open(next(Path(D).rglob('*.bin')), 'rb', 0).read(65536))")
        waited = time.perf_counter() - started
        puppet("epoch()")
        return waited / (time.perf_counter() - started)


def sampling(cluster):
    """A header and one sample for each open, of shards that have no room."""
    data, loads = make_dataset(cluster.folder / "data", 6, 32 * MIB), []
    code = """
        import glob, random, sys
        paths, dice = sorted(glob.glob(sys.argv[1] + "/*/*")), random.Random(1)
        for _ in range(80):
            with open(dice.choice(paths), "rb", 128 << 10) as file:
                file.read(128), file.seek(dice.randrange(30 << 20)), file.read(10_000)
    """
    for is_cached in (True, False):
        with slow_source(data) as (source, load):
            command, window = python(code, source), ["--memory", "200M"]
            (
                cluster.node(source, command, 0, 1, "0", window)
                if is_cached
                else cluster.start(command)
            ).finish()
            loads.append(load().bytes)
    return loads[0] / loads[1]


def start_up(cluster):
    data = make_dataset(cluster.folder / "data", 1, KIB)
    ours = partial(timed, lambda: cluster.node(data, ["cat", *data.rglob("*.bin")]))
    return in_turns(ours, partial(timed, lambda: cluster.start(python("import asyncio"))), 5)


GOALS = {  # by reference: what, the goal, and how it is measured
    "a local disk": [
        ("a hit, 4 KB", 1.25, against_no_shim, 5000, 4 * KIB),
        ("a hit, 110 KB", 1.1, against_no_shim, 2000, 110 * KIB),
        ("a hit, 16 MB", 1.05, against_no_shim, 16, 16 * MIB),
        ("a later job's first epoch, 16 KB files", 1.5, later_job),
    ],
    "no shim": [("files outside the dataset", 1.05, against_no_shim, 5000, KIB, False)],
    "a bare socket": [
        ("a peer's 1 KB file, kept here", 1.5, against_a_socket, 20_000, KIB, "1G"),
        ("a peer's 110 KB image", 2.0, against_a_socket, 3000, 110 * KIB),
        ("a peer's 8 MB shard", 1.6, against_a_socket, 64, 8 * MIB),
    ],
    "no cache": [
        ("first epoch, 16 KB files", 0.25, against_no_cache, 6000, 16 * KIB, 2, "reshuffled-shard"),
        ("first epoch, 8 MB shards", 1.05, against_no_cache, 80, 8 * MIB, 2, "fixed-shard"),
        (
            "a four-node sweep of three epochs",
            0.2,
            against_no_cache,
            24,
            8 * MIB,
            4,
            "own-order",
            3,
        ),
    ],
    "`du` alone": [("sizing a tree, scan included", 0.15, sizing)],
    "one node's scan": [("a scan by four nodes", 0.4, scans, 1, 4)],
    "the first job": [
        ("a later one under `--immutable`", 0.1, partial(scans, options=["--immutable"]), 1, 1)
    ],
    "the whole file": [("the first bytes of a cold 100 MB shard", 0.1, first_bytes)],
    "no cache, in bytes": [("sampling shards", 2, sampling)],
    "Python importing asyncio": [("start-up", 4.5, start_up)],
}


def measure(reference, what, goal, method, *arguments):
    ratios = []
    for _ in range(ROUNDS):
        with new_cluster() as cluster:
            ratios.append(round(method(cluster, *arguments), 2))
    return {
        "what": what,
        "reference": reference,
        "ratio": statistics.median(ratios),
        "range": f"{min(ratios):.2f} to {max(ratios):.2f}",
        "goal": goal,
    }


if __name__ == "__main__":
    rows = [(reference, *row) for reference in GOALS for row in GOALS[reference]]
    chosen = [row for row in rows if any(word in row[1] for word in sys.argv[1:] or [""])]
    if not chosen:
        sys.exit(__doc__)
    publish("goals", [measure(*row) for row in chosen], "what", "ratio", "reference")
