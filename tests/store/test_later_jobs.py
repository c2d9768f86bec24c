"""Copies outlive the job, are verified before use, and are shared between jobs."""

import json
import os
import time

import pytest
from source_reads import files_read_in
from testbed import (
    KIB,
    MIB,
    copies_in,
    disk_use,
    finish_all,
    make_dataset,
    wait_until,
    workload,
    write_checked,
)


@pytest.mark.parametrize(("dataset", "size"), [("shards", "9M"), ("small_files", "5M")])
def test_the_next_job_starts_warm_with_the_nodes_in_another_order(cluster, request, dataset, size):
    data = request.getfixturevalue(dataset)
    finish_all(cluster.job(data, 3, size, "--order", "reshuffled-shard"))
    cluster.cache(0).rename(cluster.cache(3))
    cluster.cache(2).rename(cluster.cache(0))
    cluster.cache(3).rename(cluster.cache(2))
    with files_read_in(data) as read:
        finish_all(cluster.job(data, 3, size))
    assert not read


def test_only_what_changed_is_fetched_again(cluster, small_files):
    finish_all(cluster.job(small_files, 3, "12M", "--order", "reshuffled-shard"))
    victims = sorted((small_files / "class-002").iterdir())[::10]
    for path in victims[:5]:
        path.write_bytes(path.read_bytes())
    for path in victims[5:]:
        path.unlink()
    write_checked(small_files / "class-000", "0000050a", b"new")
    with files_read_in(small_files) as read:
        finish_all(cluster.job(small_files, 3, "12M", "--order", "reshuffled-shard"))
    assert len(read) == 6


def test_a_rewrite_that_keeps_size_and_mtime_is_seen(cluster):
    label = cluster.folder / "data" / "label"
    label.parent.mkdir()
    for text in ("cat", "dog"):
        label.write_text(text)
        os.utime(label, (1e9, 1e9))
        assert cluster.node(label.parent, ["cat", label, label]).finish() == text * 2
    assert len(copies_in(cluster.cache())) == 1


@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "swap", "ledger", "label"])
def test_damage_between_jobs_is_found(cluster, shards, damage):
    finish_all(cluster.job(shards, 2, "12M"))
    victims = copies_in(cluster.cache(0))[:3]
    if damage in ("ledger", "label"):
        victims = list(cluster.cache(0).glob(f"*/*/{damage}*"))
    for path in victims:
        before, content = path.stat(), bytearray(path.read_bytes())
        for at in range(20, len(content), 32 if damage == "ledger" else MIB):
            content[at] ^= 1
        path.chmod(0o600)
        other = copies_in(cluster.cache(0))[-1].read_bytes()
        path.write_bytes({"cut": content[:100], "swap": other}.get(damage, content))
        path.chmod(before.st_mode)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        if damage == "delete":
            path.unlink()
    with files_read_in(shards) as read:
        finish_all(cluster.job(shards, 2, "12M", "--epochs", 2))
    assert len(read) == {"ledger": 12, "label": 0}.get(damage, 3), [*map(cluster.stats, (0, 1))]
    assert sum(cluster.stats(node)["bytes_from_source"] for node in range(2)) == len(read) * MIB


def test_jobs_on_one_node_share_their_copies(cluster, shards):
    with files_read_in(shards) as read:
        first, second = cluster.puppet(shards), cluster.puppet(shards)
        first("epoch(slice(0, 12))")
        second("epoch()")
        time.sleep(0.3)  # between two looks at a neighbour's ledger
        first("epoch()")
    assert (len(read), disk_use(cluster.cache())) == (24, 24 * MIB)
    assert [job("counters()['bytes_from_source']") for job in (first, second)] == [12 * MIB] * 2


def test_a_job_on_a_part_of_the_dataset_uses_the_copies_of_the_whole(cluster, small_files):
    cluster.node(small_files, workload(small_files)).finish()
    with files_read_in(small_files) as read:
        cluster.node(small_files / "class-003", workload(small_files / "class-003")).finish()
    assert not read


def test_the_oldest_dataset_gives_way_and_the_users_files_stay(cluster, shards):
    old, newer = (make_dataset(cluster.folder / name, 8, MIB) for name in ("old", "newer"))
    for data in (old, newer):
        cluster.node(data, workload(data), size="32M").finish()
    own = [folder / "thesis.tex" for folder in (cluster.cache(), *cluster.cache().glob("*/*/a"))]
    for path in own:
        path.write_text("mine")
    cluster.node(shards, workload(shards), size="32M").finish()
    assert all(path.read_text() == "mine" for path in own)
    assert disk_use(cluster.cache()) <= 32 * MIB + 8 * KIB
    with files_read_in(newer) as read:
        cluster.node(newer, workload(newer), size="32M").finish()
    assert not read


def test_a_smaller_limit_holds_for_what_is_there_already(cluster, shards):
    cluster.node(shards, workload(shards)).finish()
    with files_read_in(shards) as read:
        cluster.node(shards, workload(shards), size="10M").finish()
    assert (len(read), disk_use(cluster.cache())) == (14, 10 * MIB)


@pytest.mark.parametrize("name", [b"sp ace:co%lon\n\xff", b"/".join([b"long" * 60] * 12)])
def test_any_cache_path_and_tmpdir_work(cluster, shards, name):
    odd = os.fsdecode(os.fsencode(cluster.folder) + b"/" + name)
    os.makedirs(odd)
    command = workload(shards, "--epochs", 2)
    options = ["--cache", f"{odd}:1G", "--strict"]
    cluster.node(shards, command, size="0", options=options, env={"TMPDIR": odd}).finish()
    assert cluster.stats()["reads_from_node"] == 24


def test_a_dataset_that_holds_the_pool_and_our_outputs_leaves_them_out(cluster, shards):
    options = ["--pool", shards / "pool", "--log", shards / "log"]
    (shards / "log").touch()
    puppets = cluster.puppets(shards, 2, options=options)
    assert puppets[0]("os.stat(D + '/log').st_size") == (shards / "log").stat().st_size > 0


def test_staging_fills_the_pool(cluster, small_files):
    stagers = [
        cluster.milkweed("stage", *cluster.options(n, 3, "4M"), small_files) for n in range(3)
    ]
    finish_all(stagers)
    assert sum(cluster.stats(node)["bytes_from_source"] for node in range(3)) == 600 * 16 * KIB
    with files_read_in(small_files) as read:
        finish_all(cluster.job(small_files, 3, "4M"))
    assert not read


def test_staging_says_what_does_not_fit(cluster, shards):
    stager = cluster.milkweed("stage", *cluster.options(size="10M"), shards)
    stager.finish()
    assert (
        "holds 10 MiB" in stager.stderr and "14 MiB of this node's share found no" in stager.stderr
    )


def test_status_and_clean(cluster, shards, small_files):
    def run(*words):
        return cluster.milkweed(*words, "--cache", cluster.cache()).finish()

    assert "Nothing is cached" in run("status")
    cluster.node(small_files, workload(small_files)).finish()
    running = cluster.puppet(shards)
    running("epoch() + epoch()")
    status = json.loads(run("status", "--json"))
    held = {cache["datasets"][0]: (cache["copies"], cache["in_use"]) for cache in status["caches"]}
    assert held == {str(shards): (24, True), str(small_files): (600, False)}
    assert [(job["state"], job["hit_rate"]) for job in status["jobs"]] == [("serving", 0.5)]
    assert "50.0%" in run("status")

    assert run("clean", "--dry-run").endswith("would free 9.4 MiB")
    dry = cluster.milkweed("clean", "--cache", cluster.cache(), env={"MILKWEED_DRY_RUN": "1"})
    assert dry.finish().endswith("would free 9.4 MiB")
    assert run("clean", cluster.folder / "other") == "freed 0 B"
    assert len(copies_in(cluster.cache())) == 624
    assert run("clean").endswith("freed 9.4 MiB")
    assert len(copies_in(cluster.cache())) == 24
    running.close().finish()
    run("clean", shards)
    assert not [path for path in cluster.cache().rglob("*") if path.is_file()]


def test_prometheus_counters_are_refreshed_while_the_job_runs(cluster, shards):
    path = cluster.folder / "node.prom"
    cluster.puppet(shards, options=["--stats", path])("epoch()")
    line = f'dataset="{shards}"}} {24 * MIB}\n'
    wait_until(lambda: path.exists() and line in path.read_text(), "the counters")
    assert "# TYPE milkweed_bytes_from_source_total counter\n" in path.read_text()


def test_the_log_records_the_agents_events(cluster, shards):
    finish_all(cluster.job(shards, 2, "13M"))
    log = (cluster.folder / "log-0").read_text()
    assert " of job " in log and "serving" in log and "bytes_from_source" in log


@pytest.mark.parametrize(("command", "answer"), [("status", "Nothing is"), ("clean", "freed 0 B")])
def test_a_name_too_long_for_a_directory_holds_nothing(cluster, command, answer):
    cache = cluster.folder / ("x" * 300)
    assert cluster.milkweed(command, "--cache", cache).finish().startswith(answer)


def test_clean_says_when_a_dataset_is_not_cached(cluster, shards):
    cluster.node(shards, workload(shards)).finish()
    clean = cluster.milkweed("clean", "--cache", cluster.cache(), shards, f"{shards}x")
    clean.finish()
    assert clean.stderr == f"milkweed: nothing of {shards}x is cached on this node\n"
