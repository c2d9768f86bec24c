"""Predicted savings, against arithmetic and against a run with the cache."""

import pytest
from testbed import make_dataset, python
from traced_jobs import (
    analysed,
    needs,
    predicted_and_measured,
    record,
    run_cached,
    workload_commands,
)

pytestmark = needs("polars")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("savings") / "data", 36, 1 << 20)


# Out of step, what a window holds is luck, and so few files would not average it out.
@pytest.mark.parametrize(
    ("order", "window"), [("own-order", "0"), ("in-step", "8M"), ("reshuffled-shard", "0")]
)
def test_the_prediction_is_within_three_points_of_the_run(shards, tmp_path, order, window):
    predicted, measured = predicted_and_measured(shards, tmp_path, order, 3, "6M", window)

    assert predicted == pytest.approx(measured, abs=0.03)
    cached = analysed(tmp_path / "cached")
    assert cached.cached
    assert cached.nodes == 3
    assert all(cached.traffic.bytes_by_tier.values())


def test_the_memory_that_run_would_choose_is_assumed_and_stated(shards, tmp_path):
    from milkweed.report.verdict import judge

    commands = workload_commands(shards, tmp_path, "own-order", 1)
    record(shards, tmp_path / "trace", *commands, memory=64 << 20)
    usual, none = (analysed(tmp_path / "trace", cache_sizes=[0], memory=m) for m in (None, 0))

    assert usual.savings.asked[0].saved == pytest.approx(2 / 3, abs=0.01)
    assert none.savings.asked[0].saved == pytest.approx(0)
    assert "0% of the bytes by itself, and about 67% with --memory 64 MiB" in " ".join(
        judge(usual).sentences
    )
    assert usual.savings.enough.cache_bytes == none.savings.enough.cache_bytes == 36 << 20


def test_the_run_s_own_size_is_marked_however_large(shards, tmp_path):
    from milkweed.report.charts import saved_bytes

    run_cached(shards, tmp_path, workload_commands(shards, tmp_path, "own-order", 1), "1G", "0")
    job = analysed(tmp_path / "cached")
    figure = saved_bytes(job, job.savings)

    mark = figure.data[-1]
    assert mark.x[0] == figure.data[0].x[-1] == "1 GiB"
    assert mark.y[0] == pytest.approx(2 / 3)


def test_a_sample_of_the_units_predicts_as_all_do(tmp_path, monkeypatch):
    data = make_dataset(tmp_path / "data", 4000, 4096)
    record(data, tmp_path / "trace", *workload_commands(data, tmp_path, "own-order", 2, epochs=2))
    request = {"cache_sizes": [4 << 20], "memory": 0}
    (whole,) = analysed(tmp_path / "trace", **request).savings.asked

    monkeypatch.setattr("milkweed.report.savings.MOST_READS", 10)
    (sampled,) = analysed(tmp_path / "trace", **request).savings.asked

    assert whole.saved == pytest.approx(0.5 * 3 / 4, abs=0.02)
    assert sampled.saved == pytest.approx(whole.saved, abs=0.02)


def test_a_file_larger_than_a_cache_is_placed_in_chunks(tmp_path):
    with (file := tmp_path / "samples.h5").open("wb") as sparse:
        sparse.truncate(64 << 20)
    code = """
        import os, random, sys
        file = os.open(sys.argv[1], os.O_RDONLY)
        for epoch in range(2):
            for sample in random.sample(range(256), 256):
                os.pread(file, 1 << 18, sample << 18)
    """
    record(file, tmp_path / "trace", python(code, file), python(code, file))

    half, whole = analysed(tmp_path / "trace", cache_sizes=[16 << 20, 32 << 20]).savings.asked

    assert (half.saved, whole.saved) == pytest.approx((0.375, 0.75), abs=0.01)
