"""Ray clusters, started under milkweed or before it, and some that grow and shrink."""

from pathlib import Path

import pytest
from launchers.simulated import READER, assert_learns, digests, losses, need
from testbed import reads_in, wait_until

DRIVER = Path(__file__).with_name("ray_driver.py")
START = ["ray", "start", "--block", "--num-cpus=2", "--object-store-memory=80000000"]
# Whatever started Ray has no say in who meets.
FOREIGN = {"SLURM_JOB_ID": "8", "SLURM_ARRAY_JOB_ID": "7", "MILKWEED_SHARE": "other"}


def start_node(nodes, number, wrapper, variables):
    head = ["--head", "--include-dashboard=false"]
    role = head if number == 1 else ["--address=10.77.0.1:6379"]
    role += [f"--node-ip-address=10.77.0.{number}", f'--resources={{"node{number}": 9}}']
    return nodes.start(
        *wrapper, *START, *role, node=f"node{number}", PYTHONUNBUFFERED="1", **variables
    )


def start_ray(nodes, numbers=(1, 2), wrapper=(), variables=FOREIGN):
    need(modules=["ray"])
    if 1 in numbers:
        # The token goes in the cluster's own home. Older versions need none, and lack this command.
        nodes.start("ray", "get-auth-token", "--generate").popen.wait(60)
    daemons = [start_node(nodes, number, wrapper, variables) for number in numbers]

    def started():
        for daemon in daemons:
            assert daemon.popen.poll() is None, daemon.stderr[-3000:]
        return all("Ray runtime started" in daemon.stdout for daemon in daemons)

    wait_until(started, "Ray to start")
    return daemons


def ours_on(nodes):
    return nodes.processes("milkweed.agent") or nodes.processes("milkweed.ray.agent_host")


def drive(nodes, job, files):
    return nodes.run("python", DRIVER, job, files, READER, node="node1")


def drive_while_growing(nodes, job, files, newcomers):
    start_ray(nodes, [1])
    driver = nodes.start("python", DRIVER, job, files, READER, node="node1")
    wait_until(lambda: driver.stdout or driver.popen.poll() is not None, "pending tasks")
    start_ray(nodes, newcomers)
    return driver.finish()


@pytest.fixture(scope="module")
def running(lasting_nodes):
    start_ray(lasting_nodes)
    return lasting_nodes


def test_a_cluster_started_under_milkweed(nodes, files, read_once):
    expected = digests(files, 2)
    with read_once(files):
        daemons = start_ray(nodes, (1, 2), ["milkweed", "run", "--nodes=2", files, "--"], {})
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
    [summary] = [line for line in driver.stderr.splitlines() if "spared the source" in line]
    assert "on 2 nodes" in summary
    wait_until(lambda: not ours_on(running), "the agents and their hosts to end")
    assert running.run("sh", "-c", "find ~ -name '*milkweed*'").stdout == ""


def test_what_one_node_writes_the_other_reads(running, files):
    assert drive(running, "rewrite", files).stdout == "b'new'\n"


def test_a_node_that_misses_a_write_reads_it_and_gets_its_lease_back(running, files):
    assert drive(running, "rewrite_unheard", files).stdout == "b'new' b'new'\n"


def test_a_mistake_is_raised_in_the_driver(running, files):
    option, dataset = drive(running, "mistakes", files).stdout.splitlines()
    assert option.startswith("--cache: '12Q' is not a size")
    assert dataset.endswith("absent: No such file or directory, on every Ray node")


@pytest.mark.parametrize("hidden", ["..", "."], ids=["no-directory", "bare-mount-point"])
def test_a_node_without_the_mount_is_left_out(running, files, read_once, hidden):
    (digest,) = digests(files, 1)
    running.run("mount", "-t", "tmpfs", "nothing", files / hidden, node="node2")
    with read_once(files):
        driver = drive(running, "without_a_mount", files)
    assert driver.stdout.split() == [digest, "False", "CannotCacheError"]
    assert f"milkweed: node2: dataset {files}: " in driver.stderr


def test_a_node_that_lives_on_without_its_agent_host_ends_all_leases(running, files):
    driver = drive(running, "lose_an_agent_host", files)
    assert driver.stdout == "b'new'\n"
    assert "node2 has lost its agent" in driver.stderr


@pytest.mark.parametrize("loss", ["scale_down", "crash"])
def test_a_cluster_that_grows_to_three_nodes_and_loses_one(nodes, files, loss):
    expected = digests(files, 2)
    with reads_in(files) as reads:
        driver = drive_while_growing(nodes, loss, files, [2, 3])
    assert driver.stdout.split()[-2:] == expected  # after what Ray says of a crash
    print(f"{reads.total()} reads of {len(reads)} files")
    assert reads.total() <= 1.5 * len(reads)
    wait_until(lambda: not ours_on(nodes), "the agents and their hosts to end")


def test_writes_before_a_join_and_in_the_middle_of_it(nodes, files):
    driver = drive_while_growing(nodes, "write_across_a_join", files, [2])
    assert driver.stdout.splitlines() == ["pending", *["b'earlier' b'later'"] * 2]
    assert "does not answer" not in driver.stderr


def test_the_sweep_example(running, images, read_once):
    need(modules=["pandas", "pyarrow"])
    with read_once(images):
        best = running.run("python", "ray/sweep.py", images, node="node1").stdout.splitlines()[-1]
    assert losses(best)[0] < 0.5


def test_the_multi_worker_example(running, records, read_once):
    need(modules=["pandas", "pyarrow"])
    with read_once(records):
        assert_learns(running.run("python", "ray/multi_worker.py", records, node="node1").stdout)
