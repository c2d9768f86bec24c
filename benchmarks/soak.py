"""Six nodes in network namespaces share a pool under seeded faults: python benchmarks/soak.py

In each round, four of them run one job, and two run one-node jobs that end and are followed by others.
Agents and whole nodes are killed and paused, links are cut, and disks fill up; a killed node comes back
as a newcomer. It fails on a wrong byte, a hang, or an agent whose descriptors or memory keep growing.
Node 0 is never killed, so that its agent lives long enough to show growth. Needs unshare, nsenter and
ip, but not root.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from testbed import KIB, MIB, Cluster, make_dataset, python, wait_until

NODES, IN_THE_LARGE_JOB = 6, 4
FAULTS = ["kill agent", "kill node", "end job"] * 3
FAULTS += ["pause agent", "pause node", "partition", "full disk"] * 2
HANG_SECONDS = 20
MOST_DESCRIPTORS, MOST_GROWTH = 150, 24 * MIB

READER = """
    import json, os, random, signal, sys, time
    import workload

    data, stop, seed = sys.argv[1:]
    files, order = workload.list_files(data), random.Random(seed)
    reads, longest, pauses = 0, 0.0, []
    signal.signal(signal.SIGCONT, lambda *_: pauses.append(1))

    def timed(call):
        def run(*arguments):
            global longest
            started, paused = time.monotonic(), len(pauses)
            result = call(*arguments)
            longest = max(longest, (time.monotonic() - started) * (paused == len(pauses)))
            return result
        return run

    os.open, os.pread = timed(os.open), timed(os.pread)
    while not os.path.exists(stop):
        workload.check(order.choice(files))
        time.sleep(0.005)
        reads += 1
        if reads == 100:
            print("warm", flush=True)
    print(json.dumps([reads, longest]))
"""


def run(*words):
    subprocess.run([str(word) for word in words], check=True)


def bridged_node(cluster, node=None, switch=None):
    """Returns the words that enter a new network namespace: a switch, or a node plugged into one."""
    holder = cluster.start(["unshare", "--net", "sh", "-c", "echo up; exec sleep inf"])
    wait_until(lambda: holder.stdout, "a namespace")
    enter, port = ["nsenter", f"--net=/proc/{holder.popen.pid}/ns/net"], f"port{node}"
    if not switch:
        run(*enter, "ip", "link", "add", "switch", "up", "type", "bridge")
        return enter
    far_end = ["peer", "name", "eth0", "netns", holder.popen.pid]
    run(*switch, "ip", "link", "add", port, "type", "veth", *far_end)
    run(*switch, "ip", "link", "set", port, "master", "switch", "up")
    run(*enter, "ip", "address", "add", f"10.78.0.{node + 1}/24", "dev", "eth0")
    run(*enter, "ip", "link", "set", "eth0", "up")
    return enter


class Soak:
    def __init__(self, cluster, seed):
        self.cluster, self.random = cluster, random.Random(seed)
        self.data = cluster.folder / "data"
        make_dataset(self.data / "small", 1500, 16 * KIB)
        make_dataset(self.data / "shards", 30, MIB)
        make_dataset(self.data / "huge", 1, 17 * MIB)
        run("mount", "-t", "tmpfs", "none", "/dev/shm")
        self.switch = bridged_node(cluster)
        self.entries = [self.make_node(node) for node in range(NODES)]
        self.faults, self.reads, self.longest, self.growth = Counter(), 0, 0.0, []
        self.nodes, self.stops, self.starts, self.from_peers = {}, {}, 0, 0

    def make_node(self, node):
        enter = bridged_node(self.cluster, node, self.switch)
        self.cluster.cache(node).mkdir()
        run("mount", "-t", "tmpfs", "-o", "size=20m", "none", self.cluster.cache(node))
        return enter

    def start(self, node):
        self.starts += 1
        is_alone, stop = node >= IN_THE_LARGE_JOB, self.cluster.folder / f"stop-{self.starts}"
        slurm = {
            "SLURM_ARRAY_JOB_ID": "1",
            "SLURM_JOB_ID": str(self.starts if is_alone else self.large_job),
            "SLURM_STEP_ID": "0",
            "SLURM_STEP_NUM_NODES": str(1 if is_alone else IN_THE_LARGE_JOB),
        }
        options = ["--pool", self.cluster.folder / "pool", "--listen", f"10.78.0.{node + 1}"]
        self.stops[node] = stop
        self.nodes[node] = self.cluster.node(
            self.data,
            python(READER, self.data, stop, self.starts),
            node,
            size="14M",
            options=[*options, "--linger", 3],
            before=self.entries[node],
            env={"PYTHONPATH": sys.path[0], **slurm},
        )

    def finish(self, node):
        process = self.nodes[node]
        reads, longest = json.loads(process.finish(60).splitlines()[-1])
        self.reads, self.longest = self.reads + reads, max(self.longest, longest)
        self.from_peers += self.cluster.stats(node)["reads_from_peers"]
        wait_until(lambda: not process.pids(), "every process to end", 20)

    def play_round(self, number, faults):
        for path in self.random.sample(sorted(self.data.rglob("*.bin")), 150):
            os.utime(path)  # so that each round has fills to be interrupted
        self.large_job = self.starts + 1
        for node in range(NODES):
            self.start(node)
        wait_until(
            lambda: all("warm" in node.stdout for node in self.nodes.values()), "the start", 120
        )
        before = footprint(self.nodes[0].agent())
        self.inflict(faults)
        after = footprint(self.nodes[0].agent())
        self.growth.append((after[0], after[1] - before[1]))
        for stop in self.stops.values():
            stop.touch()
        for node in self.nodes:
            self.finish(node)
        print(
            f"round {number}: node 0's agent had {before[0]} then {after[0]} descriptors, and "
            f"{before[1] / MIB:.0f} then {after[1] / MIB:.0f} MiB",
            flush=True,
        )

    def inflict(self, faults):
        """A fault lasts up to six seconds, and others begin meanwhile."""
        cures = {}
        while faults or cures:
            time.sleep(self.random.uniform(0.2, 1.2))
            for node in [node for node, (due, _) in cures.items() if due <= time.monotonic()]:
                cures.pop(node)[1]()
            fault, node = self.random.choice(FAULTS), self.random.choice(sorted(self.nodes))
            spared = fault.startswith("kill") and node == 0
            if faults and node not in cures and not spared and (cure := self.begin(fault, node)):
                cures[node] = time.monotonic() + self.random.uniform(0.5, 6), cure
                self.faults[fault] += 1
                faults -= 1

    def begin(self, fault, node):
        """Returns how to end it, or None if it does not apply."""
        process, ballast = self.nodes[node], self.cluster.cache(node) / "ballast"
        if fault.endswith("agent"):
            if not (agent := process.agent()):
                return None
            os.kill(agent, signal.SIGKILL if fault == "kill agent" else signal.SIGSTOP)
            return lambda: process.agent() == agent and os.kill(agent, signal.SIGCONT)
        if fault == "kill node":
            assert process.popen.poll() is None, process.stderr
            process.signal_all()
            return lambda: self.start(node)
        if fault == "end job":
            if node < IN_THE_LARGE_JOB:
                return None
            self.stops[node].touch()
            return lambda: self.finish(node) or self.start(node)
        if fault == "pause node":
            process.signal_all(signal.SIGSTOP)
            return lambda: process.signal_all(signal.SIGCONT)
        if fault == "partition":
            run(*self.switch, "ip", "link", "set", f"port{node}", "nomaster")
            return lambda: run(*self.switch, "ip", "link", "set", f"port{node}", "master", "switch")
        # Copies go first, so that there is something to write.
        for path in sorted(self.cluster.cache(node).glob("*/*/[0-3]/*")):
            path.unlink(missing_ok=True)
        with suppress(OSError), ballast.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(MIB))
        return ballast.unlink


def footprint(pid):
    """Leaves out the window's copies, which come with faults and have a limit of their own."""
    links = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            links.append(os.readlink(descriptor))
    private = Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]
    return sum(not link.startswith(("/memfd:", "/#")) for link in links), int(private) * KIB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        with tempfile.TemporaryDirectory(prefix="milkweed-soak-") as folder:
            namespaces = [
                "--map-root-user",
                "--net",
                "--mount",
                "--pid",
                "--fork",
                "--kill-child",
                "--mount-proc",
            ]
            return subprocess.call(
                ["unshare", *namespaces, sys.executable, *sys.argv, "--inside", folder]
            )
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    with closing(Cluster(options.inside)) as cluster:
        soak = Soak(cluster, options.seed)
        for number in range(options.rounds):
            soak.play_round(number, options.faults // options.rounds)
    print(f"{soak.faults.total()} faults: {dict(soak.faults)}")
    print(f"{soak.starts - NODES * options.rounds} nodes came while others were at work")
    print(f"{soak.reads:,} files read, none wrong; {soak.from_peers:,} reads came from peers")
    print(f"the longest call took {soak.longest:.1f} s")
    descriptors, growth = map(max, zip(*soak.growth, strict=True))
    print(f"at most {descriptors} descriptors, and {growth / MIB:.1f} MiB of growth in a round")
    return soak.longest > HANG_SECONDS or descriptors > MOST_DESCRIPTORS or growth > MOST_GROWTH


if __name__ == "__main__":
    sys.exit(main())
