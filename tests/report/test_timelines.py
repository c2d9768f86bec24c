"""The split into computing, communicating and waiting for input."""

import gzip
import json
import sys
from pathlib import Path

import pytest
from testbed import make_dataset
from traced_jobs import analysed, needs, on_loopback, record

from milkweed.errors import UsageError
from milkweed.report.timelines import split_time


@needs("polars", "torch")
def test_injected_delays_are_recovered_within_a_tenth(tmp_path):
    from milkweed.report.verdict import judge

    data, timelines = make_dataset(tmp_path / "data", 24, 1000), tmp_path / "trace" / "timelines"
    timelines.mkdir(parents=True)
    job = [sys.executable, Path(__file__).with_name("delayed_training.py"), data, timelines]
    record(data, tmp_path / "trace", [*on_loopback(), *job])

    found = analysed(tmp_path / "trace")

    for rank in found.split.ranks:
        clock = json.loads((timelines / f"rank{rank.rank}.clock").read_text())
        print(rank.seconds, clock)
        for activity in ["input", "compute", "communication"][: 3 - rank.rank]:
            assert rank.seconds[activity] == pytest.approx(clock[activity], rel=0.1)
    verdict = judge(found)
    assert verdict.headline.startswith("Training waits for input")
    assert {"loader", "communication"} <= {advice.topic for advice in verdict.advice}
    assert any("wait for rank 1" in advice.title for advice in verdict.advice)


def span(category, name, start, end):
    return {"ph": "X", "cat": category, "name": name, "ts": start * 1e6, "dur": (end - start) * 1e6}


def test_on_a_gpu_only_what_kernels_do_not_hide_is_lost(tmp_path):
    events = [
        span("user_annotation", "ProfilerStep#1", 0, 10),
        span(
            "user_annotation", "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", 0, 3
        ),
        span("kernel", "sgemm", 2, 6),
        span("kernel", "ncclDevKernel_AllReduce_Sum_f32", 5, 8),
    ]
    profile = {"distributedInfo": {"rank": 3}, "traceEvents": events}
    (tmp_path / "a.pt.trace.json.gz").write_bytes(gzip.compress(json.dumps(profile).encode()))

    (rank,) = split_time([tmp_path], []).ranks

    assert rank.rank == 3
    assert rank.seconds == pytest.approx({"input": 2, "compute": 4, "communication": 2, "other": 2})
    assert rank.over_time["input"][:12] == pytest.approx([1] * 12)


@pytest.mark.parametrize("ending", ["]", ",\n", ',\n{"ph": "B", "na'])
def test_horovod_shows_communication_and_claims_no_more(tmp_path, ending):
    steps = [
        (1, "B", "NEGOTIATE_ALLREDUCE", 0),
        (1, "E", None, 1),
        (1, "B", "ALLREDUCE", 1),
        (1, "B", "WAIT_FOR_DATA", 1),
        (1, "E", None, 2),
        (1, "E", None, 4),
        (2, "B", "ALLREDUCE", 9),
        (2, "E", None, 10),
    ]
    events = [{"name": "process_name", "ph": "M", "pid": 1, "args": {"name": "weights"}}]
    events += [
        {"ph": phase, "ts": time * 10**6, "pid": tensor} | ({"name": name} if name else {})
        for tensor, phase, name, time in steps
    ]
    (tmp_path / "timeline.json").write_text(json.dumps(events)[:-1] + ending)
    warnings = []

    split = split_time([tmp_path / "timeline.json"], warnings)

    assert not split.sees_input
    assert split.ranks[0].seconds == pytest.approx(
        {"input": 0, "compute": 1, "communication": 4, "other": 5}
    )
    assert bool(warnings) == ("na" in ending)


@pytest.mark.parametrize("text", ["", "{}", "[]", '{"traceEvents": []}', "[1, 2]", "\xff"])
def test_what_is_no_timeline_is_refused(tmp_path, text):
    (tmp_path / "a.json").write_text(text, encoding="latin-1")

    with pytest.raises(UsageError, match="not a timeline"):
        split_time([tmp_path], [])
