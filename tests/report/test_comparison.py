"""Two runs with a known difference, and how the report explains it."""

import copy

import pytest
from testbed import make_dataset, python
from traced_jobs import (
    analysed,
    milkweed,
    needs,
    record,
    run_cached,
    slow_source,
    workload_commands,
)

pytest.importorskip("polars")
from milkweed.report.comparison import compare
from milkweed.report.summary import as_text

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
        for tier in phase.call_seconds_by_tier if phase.bytes else []:
            phase.call_seconds_by_tier[tier] *= length / phase.seconds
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
    assert "it spent 100% on this node (for 100% of the bytes)" in first
    assert "the other run spent 100% on the source" in first


def test_a_loss_is_found_in_its_phase_and_weighed_against_the_later_gain(plain, cached):
    comparison = compare([taking(plain, 1, 3, 6, 0), taking(cached, 9, 3, 4, 0)])

    assert "takes 1.60 times as long" in comparison.headline
    lost, gained, ahead = comparison.runs[1].reasons
    assert lost.startswith("It lost 8 s in start-up (9 s against 1 s): that time lies outside")
    assert gained.startswith("It gained 2 s in the later epochs")
    assert "ahead after 6 more epochs" in ahead


def test_time_that_the_calls_cannot_account_for_is_not_put_down_to_them(plain, cached):
    computing = copy.deepcopy(plain)
    computing.phases[2].seconds += 100
    computing.seconds += 100

    first, *_ = compare([cached, computing]).runs[1].reasons

    assert "the main cause is not their speed" in first


def test_epochs_that_only_one_run_made_are_put_down_to_their_bytes(plain, data, tmp_path):
    record(data, tmp_path / "once", *workload_commands(data, tmp_path, "own-order", 1, epochs=1))

    once = taking(analysed(tmp_path / "once"), 1, 3, 0, 0)
    reasons = compare([once, taking(plain, 1, 3, 6, 0)]).runs[1].reasons

    assert reasons[0].endswith("(6 s against 0 s): it read 2 MiB against 0 B.")
    assert reasons[-1] == "It made 3 epochs against 1, so its work may differ."


def test_a_log_without_durations_gets_no_cause_and_cures_nothing(plain, data, tmp_path):
    record(data, tmp_path / "trace", *workload_commands(data, tmp_path, "own-order", 1))
    milkweed("report", tmp_path / "trace", "--format", "sdlprof-json", "-o", tmp_path / "logs")

    run = compare([plain, taking(analysed(tmp_path / "logs"), 0, 30, 60, 0)]).runs[1]

    assert run.reasons[0].endswith("a log without durations cannot show why.")
    assert run.differences == []


def test_a_job_that_maps_its_data_gets_no_cause(data, tmp_path):
    code = """
        import mmap, os, sys
        for path in 2 * sys.argv[1:]:
            mmap.mmap(os.open(path, os.O_RDONLY), 0, prot=mmap.PROT_READ)
    """
    record(data, tmp_path / "trace", python(code, *data.glob("*/*")))
    job = analysed(tmp_path / "trace")

    (reason,) = compare([taking(job, 1, 1, 1, 1), taking(job, 1, 1, 1, 9)]).runs[1].reasons

    assert "page faults" in reason
    assert job.savings.enough.saved > 0


def test_a_cache_that_is_too_small_has_not_ended_the_rereading(plain, data, tmp_path):
    run_cached(data, tmp_path, workload_commands(data, tmp_path, "own-order", 1), "200K", "0")

    differences = " ".join(compare([plain, analysed(tmp_path / "cached")]).runs[1].differences)

    assert "New: The cache is too small" in differences and "again and again" not in differences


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


def test_ranks_that_leave_the_reading_to_another_count(data, tmp_path):
    (reader,) = workload_commands(data, tmp_path, "own-order", 1, epochs=1)
    record(data, tmp_path / "trace", ["env", "RANK=0", *reader], ["env", "RANK=1", "true"])

    assert analysed(tmp_path / "trace").ranks == 2


def test_a_run_that_read_nothing_is_compared_and_cures_nothing(plain, data, tmp_path):
    run_cached(data, tmp_path, [["ls", "-R", data]], "8M", "0")
    idle = analysed(tmp_path / "cached")

    assert idle.bytes_from_source == 0
    for jobs in ([plain, idle], [idle, plain]):
        assert "No longer" not in as_text(jobs) and "its work may differ" in as_text(jobs)
