"""A Ray cluster of two nodes, started under milkweed or before it."""

from pathlib import Path

import pytest
from launchers.simulated import READER, assert_learns, digests, losses, need
from testbed import wait_until

DRIVER = Path(__file__).with_name("ray_driver.py")
START = ["ray", "start", "--block", "--num-cpus=2", "--object-store-memory=80000000"]
ROLES = {
    "node1": ["--head", "--include-dashboard=false", "--node-ip-address=10.77.0.1"],
    "node2": ["--address=10.77.0.1:6379", "--node-ip-address=10.77.0.2"],
}


def start_ray(nodes, wrapper=()):
    need(modules=["ray"])
    # The token goes in the cluster's own home. Older versions need none, and lack this command.
    nodes.start("ray", "get-auth-token", "--generate").popen.wait(60)
    daemons = [
        nodes.start(*wrapper, *START, *role, node=node, PYTHONUNBUFFERED="1")
        for node, role in ROLES.items()
    ]

    def started():
        for daemon in daemons:
            assert daemon.popen.poll() is None, daemon.stderr[-3000:]
        return all("Ray runtime started" in daemon.stdout for daemon in daemons)

    wait_until(started, "Ray to start")
    return daemons


def drive(nodes, job, files):
    return nodes.run("python", DRIVER, job, files, READER, node="node1")


@pytest.fixture(scope="module")
def running(lasting_nodes):
    start_ray(lasting_nodes)
    return lasting_nodes


def test_a_cluster_started_under_milkweed(nodes, files, read_once):
    expected = digests(files, 2)
    with read_once(files):
        daemons = start_ray(nodes, ["milkweed", "run", "--nodes=2", files, "--"])
        assert drive(nodes, "tasks", files).stdout.split() == expected
    head, worker = daemons
    worker.terminate()
    # A worker that outlives its head waits a long time for it.
    wait_until(
        lambda: not nodes.processes("--address=10.77.0.1:6379 --node-ip"), "the worker to end"
    )
    head.terminate()
    wait_until(lambda: not nodes.processes("milkweed.agent"), "the agents to end")


def test_tasks_and_actors_of_a_running_cluster(running, files, read_once):
    expected = digests(files, 4)
    with read_once(files):
        driver = drive(running, "tasks_and_actors", files)
    assert driver.stdout.split() == expected
    assert "milkweed: node2: read" in driver.stderr
    wait_until(lambda: not running.processes("milkweed.agent"), "the agents to end")
    assert running.run("sh", "-c", "find ~ -name '*milkweed*' -o -name 'lead.*'").stdout == ""


def test_what_one_node_writes_the_other_reads(running, files):
    assert drive(running, "rewrite", files).stdout == "b'new'\n"


def test_a_fence_is_relayed_and_stops_only_its_node(running, files):
    assert drive(running, "rewrite_unheard", files).stdout == "b'new' b'new'\nTrue False\n"


def test_a_mistake_is_raised_in_the_driver(running, files):
    assert drive(running, "mistake", files).stdout.startswith("--cache: '12Q' is not a size")


def test_the_sweep_example(running, images, read_once):
    need(modules=["pandas", "pyarrow"])
    with read_once(images):
        best = running.run("python", "ray/sweep.py", images, node="node1").stdout.splitlines()[-1]
    assert losses(best)[0] < 0.5


def test_the_multi_worker_example(running, records, read_once):
    need(modules=["pandas", "pyarrow"])
    with read_once(records):
        assert_learns(running.run("python", "ray/multi_worker.py", records, node="node1").stdout)
