"""`status` and `clean` on a login node, which has neither the nodes' disks nor their /dev/shm."""

import json
import signal

import pytest
from testbed import MIB, MILKWEED, named_job, pause, wait_until


@pytest.fixture
def login(cluster, unshared):
    own_shm = [*unshared, "sh", "-c", 'mount -t tmpfs shm /dev/shm && exec "$@"', "-"]
    places = ["--pool", cluster.folder / "pool", "--cache", cluster.cache(9)]
    return lambda *words: cluster.start([*own_shm, *MILKWEED, "status", *places, *words])


def test_it_shows_each_pool_once_with_its_nodes_fill_and_rates(cluster, shards, small_files, login):
    shared = cluster.puppets(shards, 2, "16M", options=["--share", "a\nsweep"])
    options = ["--pool", cluster.folder / "pool", "--listen", "127.0.0.1"]
    cluster.puppet(small_files, 2, 1, "1G", options, env=named_job(0))("await_cache()")
    for puppet in shared:
        puppet.send("while True: epoch(); time.sleep(0.1)")

    def busy_pools():
        pools = sorted(json.loads(login("--json").finish())["pools"], key=lambda p: len(p["nodes"]))
        return pools if pools[-1]["counters"]["bytes_read"] > 48 * MIB else None

    single, double = wait_until(busy_pools, "an epoch on both")
    assert [node["datasets"] for node in single["nodes"]] == [[str(small_files)]]
    assert [node["state"] for node in double["nodes"]] == ["serving"] * 2
    assert double["counters"]["bytes_from_source"] == 24 * MIB
    assert 24 * MIB <= double["used"] <= double["capacity"] == 32 * MIB
    assert double["rates"]["bytes_read"] > 0 == single["rates"]["bytes_read"]
    assert f"Pool 'a\\nsweep' of 2 nodes: {shards}" in login().finish()


def test_it_names_nodes_that_do_not_answer_and_passes_over_dead_jobs(cluster, shards, login):
    puppets = cluster.puppets(shards, 2)
    pause(*puppets[1].process.pids())
    assert "No answer from 127.0.0.1" in login().finish()
    for puppet in puppets:
        puppet.process.signal_all()
    assert "No pool of yours answers" in login().finish()


def test_watch_follows_a_pool_until_it_is_interrupted(cluster, shards, login):
    watch = login("--watch", "--json")
    wait_until(lambda: '"pools": []' in watch.stdout, "the first report")
    cluster.puppets(shards, 2)[0]("epoch()")
    wait_until(lambda: f'"bytes_read": {24 * MIB}' in watch.stdout, "the epoch to show")
    watch.popen.send_signal(signal.SIGINT)
    assert watch.popen.wait(20) == 130 and "Traceback" not in watch.stderr


@pytest.mark.parametrize("is_in_a_step", [False, True])
def test_clean_says_how_to_reach_the_nodes(cluster, is_in_a_step):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": "2"}
    clean = cluster.milkweed("clean", "--cache", cluster.cache(), env=step if is_in_a_step else {})
    assert clean.finish() == "freed 0 B"
    assert ("srun -w NODES milkweed clean" in clean.stderr) != is_in_a_step
