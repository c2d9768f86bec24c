"""How milkweed grows with files and with nodes.

python benchmarks/scale.py [files] [synthetic] [churn] [agents] [serving] [shards] [warm] [quiet]
"""

import os
import re
import resource
import socket
import stat
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from rig import new_cluster, publish

# isort: split
from catalogs import catalog_with
from churn import run_with_churn
from source_reads import files_read_in
from testbed import KIB, MIB, close_all, finish_all, make_dataset, python

from milkweed.abi.layout import Flag
from milkweed.catalog import Survey, make_survey
from milkweed.sources.folder import Folder
from milkweed.sources.tree import Tree

PER_FOLDER = 1000
# Hits on files from all over the catalog, against the same in a plain folder, taking turns.
HITS = """
    def seconds(paths):
        started = time.thread_time()
        for path in paths:
            os.close(os.open(path, os.O_RDONLY))
        return (time.thread_time() - started) / len(paths)
    rounds = [(seconds(cached), seconds(plain)) for _ in range(30)]
    [min(column) for column in zip(*rounds)]
"""
BARE_ASKER = """
    import socket, sys
    connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
    for _ in range(int(sys.argv[2])):
        connection.send(b"?")
        connection.recv(110 << 10, socket.MSG_WAITALL)
"""


def file_name(folder, index):
    return f"n{folder:08}_{index:05}.JPEG"


def memory_of(pid, field):
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) * KIB


def room_of(catalog):
    """Its file is mostly holes."""
    return catalog.stat().st_blocks * 512


def files():
    rows = []
    with new_cluster() as cluster:
        data, plain, made = cluster.folder / "data", cluster.folder / "plain", 0
        for count in (100_000, 1_000_000):
            for folder in range(made, made := count // PER_FOLDER):
                (data / str(folder)).mkdir(parents=True)
                for index in range(PER_FOLDER):
                    os.mknod(f"{data}/{folder}/{file_name(folder, index)}")
            spots = [
                (folder, index) for folder in range(0, made, made // 100) for index in range(20)
            ]
            names = [f"{folder}/{file_name(folder, index)}" for folder, index in spots]
            for name in names:
                (plain / name).parent.mkdir(parents=True, exist_ok=True)
                (plain / name).touch()
            started = time.monotonic()
            [puppet] = cluster.puppets(data, 1)
            ready, agent = time.monotonic() - started, puppet.process.agent()
            tables = room_of(puppet.process.session() / "catalog")
            peak, steady = memory_of(agent, "VmHWM"), memory_of(agent, "RssAnon")
            puppet(
                f"cached, plain = ([f'{{root}}/{{n}}' for n in {names}] for root in (D, '{plain}'))"
            )
            puppet("for path in cached: open(path).close()\ntime.sleep(3)")
            hit, local = puppet(HITS)
            close_all([puppet])
            rows.append(
                {
                    "files": count,
                    "scan, s": float(
                        re.findall(
                            r"scanned in ([\d.]+) s", (cluster.folder / "log-0").read_text()
                        )[-1]
                    ),
                    "ready, s": round(ready, 1),
                    "bytes a file": round(tables / count),
                    "agent's peak, MiB": peak // MIB,
                    "agent's own, MiB": steady // MIB,
                    "open and close, µs": round(hit * 1e6, 2),
                    "of a plain file, µs": round(local * 1e6, 2),
                }
            )
    publish("files", rows, "files", "ready, s", "files")


def synthetic(count=10_000_000):
    """A tree made in memory stands in for the scan; the rest is the real code."""
    tree, folders = Tree(), count // PER_FOLDER

    def folder_of(names, mode):
        folder = Folder.of_names("\0".join([*names, ""]).encode())
        for field, value in {
            "mode": mode,
            "flags": Flag.KNOWN,
            "size": 110 * KIB,
            "nlink": 1,
        }.items():
            folder.entries[field] = value
        return folder

    tree.listed[b"/"] = folder_of(map(str, range(folders)), stat.S_IFDIR)
    for folder in range(folders):
        tree.listed[b"/%d" % folder] = folder_of(
            (file_name(folder, i) for i in range(PER_FOLDER)), stat.S_IFREG
        )
    with new_cluster() as cluster:
        started = time.monotonic()
        survey = make_survey(tree, 1 << 40)
        built = time.monotonic()
        catalog = catalog_with(Survey(survey.content), cluster.folder / "catalog")
        checked = time.monotonic()
        for folder in np.random.default_rng(0).integers(folders, size=1000).tolist():
            path = f"/{folder}/{file_name(folder, 7)}".encode()
            assert catalog.path_of(catalog.find(path)) == path
        row = {
            "files": count,
            "build, s": round(built - started, 1),
            "check, s": round(checked - built, 1),
            "bytes a file": round(room_of(cluster.folder / "catalog") / count),
            "units": len(catalog.units),
            "peak, MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // KIB,
        }
    publish("synthetic", [row], "files", "build, s", "files")


def churn(epochs=4):
    """Eight units a node. A tenth of the nodes are killed and replaced before each later epoch."""
    rows = []
    for room in (1.0, 1.5):
        for nodes in (64, 512, 4096):
            with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
                outcome = run_with_churn(Path(directory), nodes, room, epochs)
            rows.append(
                {
                    "room": room,
                    "nodes": nodes,
                    "passes": round(outcome.passes, 3),
                    "passes that left": round(outcome.passes_that_left, 3),
                    "messages a node": round(outcome.messages.mean()),
                    "most messages": int(outcome.messages.max()),
                    "directory calls a node": round(outcome.directory_calls.mean(), 1),
                    "most directory calls": int(outcome.directory_calls.max()),
                    "busiest server over the mean": round(outcome.busiest_server, 2),
                }
            )
            print(rows[-1], flush=True)
    publish("churn", rows, "nodes", "messages a node", "nodes")


def agents(nodes=32):
    with new_cluster() as cluster:
        data = make_dataset(cluster.folder / "data", 4000, 32 * KIB)
        with files_read_in(data) as read:
            started = time.monotonic()
            cluster.options = lambda *node, plain=cluster.options: [*plain(*node), "--strict"]
            finish_all(
                cluster.job(data, nodes, "5M", "--order", "reshuffled-shard", "--epochs", 3), 600
            )
        served = [cluster.stats(node)["bytes_to_peers"] for node in range(nodes)]
        row = {
            "agents": nodes,
            "source reads a file": read.total() / 4000,
            "busiest server over the mean": round(max(served) * nodes / sum(served), 2),
            "in all, s": round(time.monotonic() - started, 1),
        }
    publish("agents", [row], "agents", "in all, s", "agents")


def cpu_seconds(pid):
    """With that of threads that have ended."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def shards(count=64, size=8 * MIB, passes=10):
    """What both agents spend on a GB that crosses between them."""
    with new_cluster() as cluster:
        data = make_dataset(cluster.folder / "data", count, size)
        holder, reader = cluster.puppet(data, 0, 2), cluster.puppet(data, 1, 2, "0")
        holder("await_cache() or epoch()"), reader("epoch()")
        pids, fetched = (
            (holder.process.agent(), reader.process.agent()),
            "counters()['bytes_from_peers']",
        )
        before, gigabytes = list(map(cpu_seconds, pids)), -reader(fetched) / 1e9
        reader(f"for p in list(Path(D).rglob('*.bin')) * {passes}: p.read_bytes()")
        gigabytes += reader(fetched) / 1e9
        serve, fetch = (
            (cpu_seconds(p) - was) / gigabytes for p, was in zip(pids, before, strict=True)
        )
        close_all([holder, reader])
    rows = [
        {"agent": end, "CPU s a GB": round(s, 2)}
        for end, s in [("serving", serve), ("fetching", fetch)]
    ]
    publish("shards", rows, "agent", "CPU s a GB", "agent")


def warm(count=1_000_000):
    """From the start of `milkweed run --immutable`, on a node that has copies of all the files."""
    with new_cluster() as cluster:
        data, rows = cluster.folder / "data", []
        for folder in range(count // PER_FOLDER):
            (data / str(folder)).mkdir(parents=True)
            for index in range(PER_FOLDER):
                os.mknod(f"{data}/{folder}/{file_name(folder, index)}")
        time.sleep(0.1)
        options = ["--immutable", "--pool", cluster.folder / "pool", "--listen", "127.0.0.1"]
        cluster.milkweed("stage", *cluster.options(size="8G"), *options, data).finish(900)
        script = f"cat {data}/7/{file_name(7, 7)}; date +%s.%N; ls {data}/7 >/dev/null; date +%s.%N"
        for job in range(3):
            started = time.time()
            output = cluster.node(data, ["sh", "-c", script], size="8G", options=options).finish()
            hit, listing = (round(float(time) - started, 2) for time in output.split())
            assert (
                cluster.stats()["reads_from_node"] == cluster.stats()["listings_from_catalog"] == 1
            )
            rows.append({"job": job, "first hit, s": hit, "first listing, s": listing})
    publish("warm", rows, "job", "first hit, s", "job")


BUSY_EPOCH = """
    import subprocess
    def calls():
        counts = counters()
        checked = counts["reads_from_node"] + counts["reads_from_source"] - counts["opens_from_catalog"]
        return checked + counts["own_metadata_calls"]
    before, started = calls(), time.monotonic()
    for folder in os.scandir(f"{D}/data"):
        for file in os.scandir(folder):
            os.close(os.open(file, os.O_RDONLY))
        print("a step", file=open(f"{D}/train.log", "a"), flush=True)
        if folder.name.endswith("00"):
            subprocess.run(["/sbin/ldconfig", "-p"], env={"LC_ALL": "C"}, cwd=D, capture_output=True)
    calls() - before, time.monotonic() - started
"""


def quiet(count=1_000_000):
    """What epochs cost the source, by milkweed's own counters, in a job that logs above its data."""
    with new_cluster() as cluster:
        project, rows = cluster.folder / "project", []
        for folder in range(count // PER_FOLDER):
            (project / f"data/{folder}").mkdir(parents=True)
            for index in range(PER_FOLDER):
                Path(f"{project}/data/{folder}/{file_name(folder, index)}").write_bytes(b"x")
        time.sleep(0.1)
        cluster.milkweed("stage", *cluster.options(size="8G"), project).finish(900)
        [puppet] = cluster.puppets(project, 1, "8G")
        puppet("await_lease()")
        for epoch in range(1, 4):
            calls, seconds = puppet(BUSY_EPOCH)
            own = memory_of(puppet.process.agent(), "RssAnon") // MIB
            rate = round(calls / seconds)
            rows.append(
                {"epoch": epoch, "calls": calls, "calls a second": rate, "agent's own, MiB": own}
            )
        print(f"the agent's peak: {memory_of(puppet.process.agent(), 'VmHWM') // MIB} MiB")
    publish("quiet", rows, "epoch", "calls a second", "epoch")


def serving(count=2000, passes=10):
    def bare_loop(paths):
        """The kernel's share: this thread only hears a byte, opens a file and sends it."""
        with socket.create_server(("127.0.0.1", 0)) as server:
            asker = cluster.start(python(BARE_ASKER, server.getsockname()[1], len(paths)))
            connection = server.accept()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        started = time.thread_time()
        for path in paths:
            connection.recv(1)
            os.sendfile(connection.fileno(), descriptor := os.open(path, os.O_RDONLY), 0, 110 * KIB)
            os.close(descriptor)
        asker.finish()
        return (time.thread_time() - started) / len(paths) * 1e6

    rows = []
    for readers in (1, 4):
        with new_cluster() as cluster:
            data = make_dataset(cluster.folder / "data", count, 110 * KIB)
            holder = cluster.puppet(data, 0, 2)
            ranks = [cluster.puppet(data, 1, 2, "0")]
            ranks += [cluster.puppet(data, 1, 2, "0") for _ in range(readers - 1)]
            ranks[0]("epoch()")
            pids = holder.process.agent(), ranks[0].process.agent()
            before, started = list(map(cpu_seconds, pids)), time.monotonic()
            for rank in ranks:
                rank.send(
                    f"for p in list(Path(D).rglob('*.bin')) * {passes}: open(p, 'rb', 0).read()"
                )
            for rank in ranks:
                rank.result()
            reads = readers * passes * count
            serve, fetch = (
                (cpu_seconds(pid) - was) / reads * 1e6
                for pid, was in zip(pids, before, strict=True)
            )
            rows.append(
                {
                    "readers": readers,
                    "files a second": round(reads / (time.monotonic() - started)),
                    "CPU to serve, µs": round(serve, 1),
                    "CPU to fetch, µs": round(fetch, 1),
                    "a bare sendfile loop, µs": round(
                        bare_loop([*map(str, data.rglob("*.bin"))] * 3), 1
                    ),
                }
            )
            close_all([holder, *ranks])
    publish("serving", rows, "readers", "CPU to serve, µs", "readers")


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (files, synthetic, churn, agents, serving, shards, warm, quiet)
    }
    if set(sys.argv[1:]) - set(parts):
        sys.exit(__doc__)
    for part in sys.argv[1:] or parts:
        parts[part]()
