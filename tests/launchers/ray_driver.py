"""Jobs for test_ray.py:  ray_driver.py JOB DATASET READER"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import milkweed.ray
from milkweed.abi.session import SessionDirectory, now_ms
from milkweed.errors import MilkweedError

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
        ray.get(other.call.remote(Path.read_bytes, file))
        ray.get(one.call.remote(Path.write_text, file, "new"))
        print(ray.get(other.call.remote(Path.read_bytes, file))[:10])


def rewrite_unheard():
    """The reader's agent is stopped meanwhile, so only the relayed fence can tell it."""
    file, other_file = sorted(Path(dataset).glob("*/*"))[:2]
    with milkweed.ray.Cache(dataset, strict=True) as cache:
        one, other = [a.remote() for a in on_each_node(Worker, runtime_env=cache.runtime_env)]
        for path in (file, other_file):
            ray.get(other.call.remote(Path.read_bytes, path))
        ray.get(other.call.remote(signal_agent, signal.SIGSTOP))
        writing = one.call.remote(Path.write_text, file, "new")
        time.sleep(5)  # long enough to be given up on, but not to be replaced
        ray.get(other.call.remote(signal_agent, signal.SIGCONT))
        ray.get(writing)
        ray.get(one.call.remote(Path.write_text, other_file, "new"))
        time.sleep(3)
        print(*(ray.get(other.call.remote(Path.read_bytes, p))[:10] for p in (file, other_file)))
        print(ray.get(one.call.remote(is_leased)), ray.get(other.call.remote(is_leased)))


def signal_agent(number):
    """The session's name is this Cache's alone, and each node has a network of its own."""
    for process in psutil.process_iter(["cmdline"]):
        is_here = os.environ["MILKWEED_SESSION"] in (process.info["cmdline"] or ())
        if is_here and os.path.samefile(f"/proc/{process.pid}/ns/net", "/proc/self/ns/net"):
            process.send_signal(number)


def is_leased():
    return now_ms() < SessionDirectory(Path(os.environ["MILKWEED_SESSION"])).state.lease_until


def mistake():
    try:
        with milkweed.ray.Cache(dataset, cache="/var/tmp:12Q"):
            print("started")
    except MilkweedError as error:
        print(error)


ray.init(address="auto", log_to_driver=False)
globals()[job]()
