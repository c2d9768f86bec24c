"""Fails, and then kills, an agent at each step of filling, fetching and publishing a copy in turn.

Each step has a job of its own, which also reads what the jobs before it left in the caches.
"""

import errno
import itertools
import mmap
import struct
import subprocess
from pathlib import Path

import pytest
from testbed import KIB, MIB, copies_in, make_dataset, preloading_in_the_agent

WIRE = struct.Struct("ii56s")
PUBLISHING = {"openat", "pwrite", "fchmod", "futimens", "write", "sendmsg"}
# The victim, the reader's room, the size of a file, and the functions that make up its steps.
SCENARIOS = {
    "filling": (0, None, MIB, PUBLISHING | {"open", "fstat", "pread"}),
    "fetching to disk": (1, "1G", 200 * KIB, PUBLISHING | {"send", "recv"}),
    "fetching to memory": (1, "0", 200 * KIB, {"send", "recv", "pwrite", "futimens", "sendmsg"}),
    "serving": (0, "0", 200 * KIB, {"recv", "open", "send", "sendfile"}),
}


@pytest.fixture
def tripwire(cluster):
    path, code = cluster.folder / "tripwire", Path(__file__).with_name("tripwire.c")
    flags = [
        "-Wall",
        "-Wextra",
        "-Werror",
        "-D_GNU_SOURCE",
        "-U_FORTIFY_SOURCE",
        "-shared",
        "-fPIC",
    ]
    subprocess.run(["cc", *flags, "-o", f"{path}.so", code, "-ldl"], check=True)
    path.write_bytes(bytes(WIRE.size))
    with path.open("r+b") as file:
        variables = preloading_in_the_agent(cluster, f"{path}.so") | {"TRIPWIRE": str(path)}
        return mmap.mmap(file.fileno(), 0), variables


@pytest.mark.parametrize("error", [errno.EIO, 0], ids=["fail", "kill"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_step(cluster, tripwire, scenario, error):
    (wire, variables), (victim, room, size, functions) = tripwire, SCENARIOS[scenario]
    data = make_dataset(cluster.folder / "data", 80, size, per_folder=1)
    nodes, files = 2 if room else 1, itertools.count(1)

    def next_job():
        for process in cluster.processes:
            assert "fault of ours" not in process.stderr
        cluster.close()
        cluster.processes.clear()
        envs = {victim: variables}
        return [
            cluster.puppet(data, n, nodes, room if n else "1G", env=envs.get(n))
            for n in range(nodes)
        ]

    def trips(puppets, function, nth):
        holder, reader, end = puppets[0], puppets[-1], next(files)
        reader("await_cache()")
        if room:
            holder(f"epoch(slice({end - 1}, {end}))")
        wire[:] = WIRE.pack(nth, error, function.encode())
        assert reader(f"epoch(slice({end - 1}, {end}))") == 1
        tripped, wire[:] = WIRE.unpack(wire[:])[0] <= 0, bytes(WIRE.size)
        assert reader(f"epoch(slice({end}))") == end
        return tripped

    puppets = next_job()
    for function in sorted(functions):
        nth = 1
        while trips(puppets, function, nth):
            puppets, nth = next_job(), nth + 1
        assert nth > 1, f"{function} was never called"
    left = [path.stat() for node in range(nodes) for path in copies_in(cluster.cache(node))]
    assert all(each.st_size == size and not each.st_mode & 0o200 for each in left), "a draft"
