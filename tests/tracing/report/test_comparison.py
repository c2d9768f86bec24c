"""Two runs with a known difference, and how the report explains it."""

import copy

import pytest
from testbed import make_dataset
from traced_jobs import analysed, needs, record, run_cached, slow_source, workload_commands

pytest.importorskip("polars")
from milkweed.tracing.report.comparison import compare
from milkweed.tracing.report.summary import as_text

pytestmark = needs(programs=["cc"])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("comparison") / "slow", 16, 64 << 10)


@pytest.fixture(scope="module")
def plain(data, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("plain")
    commands = workload_commands(data, scratch, "own-order", 1)
    record(data, scratch / "plain", *commands, env=slow_source(10_000))
    return analysed(scratch / "plain")


@pytest.fixture(scope="module")
def cached(data, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("cached")
    run_cached(data, scratch, workload_commands(data, scratch, "own-order", 1), "8M", "0")
    return analysed(scratch / "cached")


def taking(job, *seconds):
    """The same run, with phases of these lengths."""
    job = copy.deepcopy(job)
    for phase, length in zip(job.phases, seconds, strict=True):
        phase.seconds = length
    job.seconds = sum(seconds)
    return job


def test_the_phases_share_out_all_of_the_time_and_the_bytes(plain, cached):
    for job in (plain, cached):
        assert sum(phase.seconds for phase in job.phases) == pytest.approx(job.seconds)
        assert [phase.bytes >> 20 for phase in job.phases] == [0, 1, 2, 0]
    assert cached.phases[2].bytes_by_tier["local"] == 2 << 20


def test_a_gain_is_put_down_to_who_served_the_reads(plain, cached):
    first, *_ = compare([taking(plain, 1, 3, 6, 0), taking(cached, 1, 3, 1, 0)]).runs[1].reasons

    assert first.startswith("It gained 5 s in the later epochs (1 s against 6 s)")
    assert "100% from this node at" in first
    assert "the other run's 100% from the source at" in first


def test_a_loss_is_found_in_its_phase_and_weighed_against_the_later_gain(plain, cached):
    comparison = compare([taking(plain, 1, 3, 6, 0), taking(cached, 9, 3, 4, 0)])

    assert "takes 1.60 times as long" in comparison.headline
    lost, gained, ahead = comparison.runs[1].reasons
    assert lost.startswith("It lost 8 s in start-up (9 s against 1 s): that time lies outside")
    assert gained.startswith("It gained 2 s in the later epochs")
    assert "ahead after 6 more epochs" in ahead


def test_a_cached_run_is_not_told_to_cache(plain, cached):
    text = " ".join(as_text([plain, cached]).split())

    assert text.count("cache it") == 1 and "cache them" not in text[text.index("cached:") :]
    assert text.index("cache it") < text.index("cached:")


def test_scaling_is_by_ranks_where_they_are_known_and_else_by_nodes(data, tmp_path):
    def run(nodes, ranks_each):
        name, script = f"{nodes}x{ranks_each}", 'for RANK in $0; do export RANK; "$@"; done'
        commands = workload_commands(data, tmp_path, "fixed-shard", nodes, epochs=1)
        if ranks_each:
            ranks = [range(node * ranks_each, (node + 1) * ranks_each) for node in range(nodes)]
            commands = [
                ["sh", "-c", script, " ".join(map(str, own)), *command]
                for own, command in zip(ranks, commands, strict=True)
            ]
        record(data, tmp_path / name, *commands)
        return analysed(tmp_path / name)

    alone = taking(run(1, 0), 0, 12, 0, 0)
    for other, unit, efficiency in [
        (run(2, 0), "node", 1.5),
        (run(1, 4), "rank", 0.75),
        (run(2, 3), "rank", 0.5),
    ]:
        comparison = compare([alone, taking(other, 0, 4, 0, 0)])
        assert (comparison.unit, comparison.runs[1].efficiency) == (unit, efficiency)
        assert f"efficiency of {efficiency:.0%}" in comparison.headline
