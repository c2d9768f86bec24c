"""The split into computing, communicating and waiting for input."""

import gzip
import json

import pytest

from milkweed.errors import UsageError
from milkweed.report.timelines import JobClock, split_time

SECOND = 10**9
BEGAN = 1_700_000_000 * SECOND
CLOCK = JobClock(BEGAN, BEGAN + 5 * SECOND, BEGAN + 100 * SECOND, lambda rank, process: rank)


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

    (rank,) = split_time([tmp_path], [], CLOCK).ranks

    assert rank.rank == 3
    assert rank.seconds == pytest.approx({"input": 2, "compute": 4, "communication": 2, "other": 2})
    assert rank.over_time["input"][:12] == pytest.approx([1] * 12)


def pytorch_from(zero):
    return {"baseTimeNanoseconds": zero, "traceEvents": [span("cpu_op", "add", 20, 32)]}


def horovod_from(zero):
    return [
        {
            "ph": "M",
            "name": "process_name",
            "args": {"start_time_since_epoch_in_micros": zero // 1000},
        },
        {"ph": "B", "name": "ALLREDUCE", "ts": 20e6},
        {"ph": "E", "ts": 32e6},
    ]


@pytest.mark.parametrize("written", [pytorch_from, horovod_from])
@pytest.mark.parametrize(
    ("zero", "is_aligned", "end"), [(BEGAN + SECOND, True, 33), (BEGAN - 999 * SECOND, False, 17)]
)
def test_a_timeline_is_put_on_the_job_s_clock_or_at_its_first_read(
    tmp_path, written, zero, is_aligned, end
):
    (tmp_path / "a.json").write_text(json.dumps(written(zero)))

    split = split_time([tmp_path], [], CLOCK)

    assert (split.is_aligned, split.end) == (is_aligned, pytest.approx(end))
    assert split.ranks[0].times[0] == pytest.approx(end - 11.95)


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

    split = split_time([tmp_path / "timeline.json"], warnings, CLOCK)

    assert not split.sees_input
    assert split.ranks[0].seconds == pytest.approx(
        {"input": 0, "compute": 1, "communication": 4, "other": 5}
    )
    assert bool(warnings) == ("na" in ending)


@pytest.mark.parametrize("text", ["", "{}", "[]", '{"traceEvents": []}', "[1, 2]", "\xff"])
def test_what_is_no_timeline_is_refused(tmp_path, text):
    (tmp_path / "a.json").write_text(text, encoding="latin-1")

    with pytest.raises(UsageError, match="not a timeline"):
        split_time([tmp_path], [], CLOCK)
