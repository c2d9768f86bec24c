"""Jobs for test_ray.py:  ray_driver.py JOB DATASET READER"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import ray
from ray.core.generated.autoscaler_pb2 import DrainNodeReason
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import milkweed.ray
from milkweed.abi.session import SessionDirectory, now_ms
from milkweed.errors import MilkweedError
from milkweed.ray.relay import Relay

job, dataset, reader = sys.argv[1:]


def on_each_node(remote, **options):
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], False) for node in ray.nodes()]
    return [remote.options(scheduling_strategy=place, **options) for place in places]


def read():
    return subprocess.check_output([reader, dataset], text=True).strip()


@ray.remote
class Worker:
    def call(self, function, *arguments):
        return function(*arguments)


def tasks(**options):
    print(*ray.get([task.remote() for task in on_each_node(ray.remote(read), **options)]))


def tasks_and_actors():
    with milkweed.ray.Cache(dataset) as cache:
        tasks(runtime_env=cache.runtime_env)
        workers = [actor.remote() for actor in on_each_node(Worker, runtime_env=cache.runtime_env)]
        print(*ray.get([worker.call.remote(read) for worker in workers]))


def rewrite():
    file = next(Path(dataset).glob("*/*"))
    with milkweed.ray.Cache(dataset, strict=True) as cache:
        one, other = [a.remote() for a in on_each_node(Worker, runtime_env=cache.runtime_env)]
        ray.get(other.call.remote(read_when_leased))
        ray.get(one.call.remote(Path.write_text, file, "new"))
        print(ray.get(other.call.remote(Path.read_bytes, file))[:10])


def rewrite_unheard():
    """The reader's agent is stopped meanwhile, so the writer must outwait its lease."""
    file, other_file = sorted(Path(dataset).glob("*/*"))[:2]
    with milkweed.ray.Cache(dataset, strict=True) as cache:
        one, other = [a.remote() for a in on_each_node(Worker, runtime_env=cache.runtime_env)]
        ray.get(other.call.remote(read_when_leased))
        ray.get(other.call.remote(signal_agent, signal.SIGSTOP))
        writing = one.call.remote(Path.write_text, file, "new")
        time.sleep(5)  # long enough to be given up on, but not to be replaced
        ray.get(other.call.remote(signal_agent, signal.SIGCONT))
        ray.get(writing)
        ray.get(one.call.remote(Path.write_text, other_file, "new"))
        time.sleep(3)
        print(*(ray.get(other.call.remote(Path.read_bytes, p))[:10] for p in (file, other_file)))
        ray.get([each.call.remote(wait_until, is_leased) for each in (one, other)])


def signal_agent(number):
    """The session's name is this Cache's alone, and each node has a network of its own."""
    for process in psutil.process_iter(["cmdline"]):
        is_here = os.environ["MILKWEED_SESSION"] in (process.info["cmdline"] or ())
        if is_here and os.path.samefile(f"/proc/{process.pid}/ns/net", "/proc/self/ns/net"):
            process.send_signal(number)


def is_leased():
    return now_ms() < SessionDirectory(Path(os.environ["MILKWEED_SESSION"])).state.trust.lease_until


def mistakes():
    for words, options in [([dataset], {"cache": "/var/tmp:12Q"}), ([f"{dataset}/absent"], {})]:
        try:
            with milkweed.ray.Cache(*words, **options):
                print("started")
        except MilkweedError as error:
            print(error)


def on(node, function, *arguments, cache=None):
    """Pending until there is such a node."""
    options = {"resources": {node: 1}, "runtime_env": cache and cache.runtime_env}
    return Worker.options(**options).remote().call.remote(function, *arguments)


def wait_until(condition):
    while not condition():
        time.sleep(0.1)


def without_a_mount():
    with milkweed.ray.Cache(dataset) as cache:
        print(ray.get(on("node1", read, cache=cache)))
        print(ray.get(on("node2", os.path.exists, f"{dataset}/class-0", cache=cache)))
    try:
        with milkweed.ray.Cache(dataset, strict=True):
            print("started")
    except MilkweedError as error:
        print(type(error).__name__)


def put_tasks_first():
    """A late node's agent host is launched only once a task there has called what this returns."""
    launch, folder = Relay._launch, Path(dataset).parent

    def launch_late(relay, node):
        wait_until(lambda: node.is_initial or (folder / node.name).exists())
        return launch(relay, node)

    Relay._launch = launch_late
    return lambda: (folder / os.uname().nodename).touch()


def grow_and_shrink(lose):
    """Each node reads a third, so the one that is lost may have the only copy of its own."""
    begin = put_tasks_first()

    def read_third(index):
        begin()
        return sum(len(file.read_bytes()) for file in Path(dataset, f"class-{index}").iterdir())

    with milkweed.ray.Cache(dataset) as cache:
        ray.get(on("node1", read_third, 0, cache=cache))
        pending = [on(f"node{index + 1}", read_third, index, cache=cache) for index in (1, 2)]
        print("pending", flush=True)
        ray.get(pending)
        del pending
        (lost,) = [node for node in ray.nodes() if "node3" in node["Resources"]]
        lose(lost["NodeID"])
        wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 2)
        print(*ray.get([on(node, read_when_leased, cache=cache) for node in ("node1", "node2")]))


def read_when_leased():
    """From then on the dataset is bulk, so the node no longer asks the source."""
    wait_until(is_leased)
    return read()


def scale_down():
    """As the autoscaler does. A node refuses unless it is idle."""
    client = ray._private.worker.global_worker.gcs_client
    reason = DrainNodeReason.DRAIN_NODE_REASON_IDLE_TERMINATION
    grow_and_shrink(lambda node: wait_until(lambda: client.drain_node(node, reason, "idle", 0)[0]))


def crash():
    def kill_all_there(_):
        network = ray.get(on("node3", os.readlink, "/proc/self/ns/net"))
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/net") == network:
                    process.kill()

    grow_and_shrink(kill_all_there)


def write_across_a_join():
    earlier, later = sorted(Path(dataset).glob("*/*"))[:2]
    begin = put_tasks_first()

    def write_at_once():
        begin()
        later.write_text("later")

    def look():
        seen = earlier.read_bytes()[:10], later.read_bytes()[:10]
        read_when_leased()
        return seen

    with milkweed.ray.Cache(dataset) as cache:
        ray.get(on("node1", look, cache=cache))
        ray.get(on("node1", earlier.write_text, "earlier", cache=cache))
        pending = on("node2", write_at_once, cache=cache)
        print("pending", flush=True)
        ray.get(pending)
        for node in ("node1", "node2"):
            print(*ray.get(on(node, look, cache=cache)))


def lose_an_agent_host():
    file = next(Path(dataset).glob("*/*"))

    def write_without_an_agent_host():
        session = SessionDirectory(Path(os.environ["MILKWEED_SESSION"]))
        for process in psutil.process_iter(["cmdline"]):
            is_agent_host = "milkweed.ray.agent_host" in " ".join(process.info["cmdline"] or ())
            if is_agent_host and os.path.samefile(
                f"/proc/{process.pid}/ns/net", "/proc/self/ns/net"
            ):
                process.kill()
        wait_until(lambda: session.status.closed)
        file.write_text("new")

    with milkweed.ray.Cache(dataset, strict=True) as cache:
        ray.get(on("node1", read_when_leased, cache=cache))
        ray.get(on("node2", write_without_an_agent_host, cache=cache))
        print(ray.get(on("node1", file.read_bytes, cache=cache))[:10])


ray.init(address="auto", log_to_driver=False)
globals()[job]()
