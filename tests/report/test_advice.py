"""Jobs with a known fault, and what the report says of them."""

import pytest
from testbed import make_dataset, python, write_checked
from traced_jobs import (
    analysed,
    needs,
    on_loopback,
    record,
    run_cached,
    slow_source,
    workload_commands,
)

pytest.importorskip("polars")
from milkweed.report.comparison import compare
from milkweed.report.verdict import judge

pytestmark = needs(programs=["cc"])
PIPELINE = """
    import sys, tensorflow as tf
    rank, tuned = int(sys.argv[2]), sys.argv[3] == "tuned"
    files = tf.data.Dataset.list_files(sys.argv[1] + "/*/*.bin", shuffle=False)
    def records(path): return tf.data.FixedLengthRecordDataset(path, 4096, buffer_size=65536)
    if tuned:
        data = files.shard(2, rank).interleave(records, 4, num_parallel_calls=4).prefetch(8)
    else:
        data = files.flat_map(records).shard(2, rank)
    assert sum(len(batch) for batch in data.repeat(2).batch(64)) == 16 * 64
"""
LOOP = """
    import os, pathlib, sys, time
    for path in pathlib.Path(sys.argv[1]).rglob("*.bin"):
        with open(path, "rb", buffering=0) as file:
            exec(sys.argv[2])
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("advice") / "slow", 16, 256 << 10)


def topics(job):
    return {advice.topic for advice in judge(job).advice}


@needs("tensorflow")
def test_the_advice_names_what_a_tuned_pipeline_does_better(data, tmp_path):
    for kind in ("naive", "tuned"):
        workers = [[*on_loopback(), *python(PIPELINE, data, rank, kind)] for rank in (0, 1)]
        record(data, tmp_path / kind, *workers, env=slow_source(5000))
    naive, tuned = analysed(tmp_path / "naive"), analysed(tmp_path / "tuned")

    assert topics(naive) - topics(tuned) == {"serial", "unsharded"}
    differences = " ".join(compare([naive, tuned]).runs[1].differences)
    assert "No longer a concern: “Every worker reads every file”" in differences
    assert "No longer a concern: “Reads are serial”" in differences


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("file.read(1 << 20)", {"serial"}),
        ("[file.read(100) for _ in range(20)]", {"serial", "small reads"}),
        ("file.read(1 << 20), [path.stat() for _ in range(70)]", {"serial", "lookups"}),
        ("[path.read_bytes() for _ in range(2)]", {"serial", "cache"}),
    ],
)
def test_each_fault_gets_its_advice_and_no_other(data, tmp_path, step, expected):
    record(data, tmp_path / "trace", python(LOOP, data, step), env=slow_source(2000))

    assert topics(analysed(tmp_path / "trace")) == expected


def test_a_job_that_mostly_computes_gets_none(data, tmp_path):
    record(data, tmp_path / "trace", python(LOOP, data, "file.read(4096 << 6), time.sleep(0.05)"))

    verdict = judge(analysed(tmp_path / "trace"))
    assert verdict.advice == []
    assert "blocked in I/O for only" in verdict.headline


def test_a_brief_load_before_a_long_computation_gets_none(data, tmp_path):
    record(data, tmp_path / "trace", python(LOOP, data, "file.read()"), env=slow_source(2000))
    job = analysed(tmp_path / "trace")
    assert topics(job) == {"serial"}

    job.seconds = 3600
    assert topics(job) == set()


def test_only_reads_that_went_round_the_cache_are_said_to_bypass_it(tmp_path):
    files = sorted(make_dataset(tmp_path / "data", 100, 20 << 10).glob("*/*"))
    code = "import sys; [open(path, sys.argv[1]).read() for path in sys.argv[2:]]"

    def titles(name, cache, mode, paths, **options):
        (scratch := tmp_path / name).mkdir()
        run_cached(tmp_path / "data", scratch, [python(code, mode, *paths)], cache, "0")
        job = analysed(scratch / "cached", **options)
        return " ".join(advice.title for advice in judge(job).advice)

    assert "bypass" in titles("writable", "8M", "r+b", 3 * files)
    assert "bypass" not in titles("neighbours-prefetched", "8M", "rb", 3 * files[::10])
    assert "bypass" not in titles("other-memory", "200K", "rb", 3 * files, memory=1 << 30)
    huge = write_checked(tmp_path / "data", "huge", bytes(20 << 20))
    assert "bypass" not in titles("all-but-its-end", "17M", "rb", 3 * [huge])


def test_a_slow_node_is_named(data, tmp_path):
    commands = workload_commands(data, tmp_path, "fixed-shard", 3, epochs=1)
    commands[1] = ["env", "SLOW_MICROSECONDS=40000", *commands[1]]
    record(data, tmp_path / "trace", *commands, env=slow_source(1000))

    job = analysed(tmp_path / "trace")
    assert job.traffic.nodes[0].name == "node1"
    assert any(advice.title.startswith("node1 reads more slowly") for advice in judge(job).advice)


def test_blocked_time_counts_overlapping_calls_once(data, tmp_path):
    code = """
        import concurrent.futures, os, pathlib, sys
        files = [os.open(path, os.O_RDONLY) for path in pathlib.Path(sys.argv[1]).rglob("*.bin")]
        list(concurrent.futures.ThreadPoolExecutor(4).map(lambda f: os.read(f, 1 << 20), files))
    """
    record(data, tmp_path / "trace", python(code, data), env=slow_source(50_000))

    blocking = analysed(tmp_path / "trace").blocking
    assert 0.8 < blocking.share <= 1
    assert 3 < blocking.streams <= 4
