"""Real jobs whose order of reading is known."""

import pytest
from testbed import make_dataset, python
from traced_jobs import analysed, needs, record, slow_source, workload_commands

pytestmark = needs("polars", programs=["cc"])
ORDERS = {
    "own-order": "own order",
    "in-step": "in step",
    "fixed-shard": "fixed shards",
    "reshuffled-shard": "reshuffled shards",
}
# Reads each of its turns whole, after a look at its header and at an index.
FILES = """
    import os, pathlib, random, sys
    paths = sorted(pathlib.Path(sys.argv[1]).rglob("*.bin"))
    for seed, first, step, count in eval(sys.argv[2]):
        for path in random.Random(seed).sample(paths, len(paths))[first::step][:count]:
            paths[0].with_name("index").read_bytes()
            os.read(os.open(path, os.O_RDONLY), 8)
            path.read_bytes()
"""
PIECES = """
    import os, random, sys
    file, rank = os.open(sys.argv[1], os.O_RDONLY), int(sys.argv[2])
    for epoch in range(3):
        for sample in random.Random(epoch).sample(range(200), 200)[rank::2]:
            os.pread(file, 64, 0), os.pread(file, 1000, 1000 * (1 + sample))
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = make_dataset(tmp_path_factory.mktemp("patterns") / "slow", 60, 1000)
    (root / "class-000" / "index").write_text("labels")
    return root


def judged(data, tmp_path, *commands):
    record(data, tmp_path / "trace", *commands, env=slow_source(100))
    return analysed(tmp_path / "trace")


@pytest.mark.parametrize("nodes", [2, 4])
@pytest.mark.parametrize("order", ORDERS)
def test_the_workload_s_orders_are_named(data, tmp_path, order, nodes):
    job = judged(data, tmp_path, *workload_commands(data, tmp_path, order, nodes))

    sharded = "shard" in order
    assert job.pattern.name == ORDERS[order]
    each = 60_000 if sharded else 60_000 * nodes
    assert [epoch.bytes for epoch in job.pattern.epochs] == [each, each, each]
    assert job.pattern.overlap == (0 if sharded else 1)
    assert (job.pattern.overlap_overall > 0.5) == (order != "fixed-shard")


@pytest.mark.parametrize(
    ("name", "epochs", "plans"),
    [
        ("single pass", 1, [[(0, 0, 1, 60)]]),
        ("same order", 2, [[(0, 0, 1, 60)] * 2]),
        ("shuffled", 2, [[(0, 0, 1, 60), (1, 0, 1, 60)]]),
        ("shards", 1, [[(0, rank, 2, 60)] for rank in (0, 1)]),
        ("own order", 1, [[(rank, 0, 1, 40)] for rank in (0, 1, 2)]),
        ("reshuffled shards", 2, [[(0, rank, 2, 60), (1, rank, 2, 15)] for rank in (0, 1)]),
        ("irregular", 4, [[(0, 0, 1, 40)] * 2, [(0, 10, 1, 40)] * 2]),
    ],
)
def test_short_runs_headers_and_an_index_do_not_mislead(data, tmp_path, name, epochs, plans):
    job = judged(data, tmp_path, *(python(FILES, data, plan) for plan in plans))

    assert (job.pattern.name, len(job.pattern.epochs)) == (name, epochs)


def test_one_file_that_is_held_open_is_judged_by_its_pieces(tmp_path):
    (file := tmp_path / "samples.h5").write_bytes(bytes(201_000))

    pattern = judged(file, tmp_path, *(python(PIECES, file, rank) for rank in (0, 1))).pattern

    assert (pattern.name, pattern.item, len(pattern.epochs)) == ("reshuffled shards", "piece", 3)


def test_on_one_node_the_readers_are_its_ranks(data, tmp_path):
    ranks = workload_commands(data, tmp_path, "fixed-shard", 2)
    script = "".join(f"RANK={n} {' '.join(map(str, words))} & " for n, words in enumerate(ranks))

    job = judged(data, tmp_path, ["sh", "-c", f"{script} wait"])

    assert (job.readers, job.pattern.name) == (["rank 0", "rank 1"], "fixed shards")
