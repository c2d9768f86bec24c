"""Stored, cut and damaged traces."""

import json
import random
import shutil
from pathlib import Path

import pytest
from traced_jobs import calls_in, milkweed

from milkweed.errors import UsageError
from milkweed.report.reading import read_trace
from milkweed.tracing.format.layout import BLOCK_BYTES, Header

# Two nodes each read 6 files of 1,000 bytes twice. Every later release must open it: never redo it.
STORED = Path(__file__).parent / "version-1"
CALLS_A_NODE = 48
# The same under `run --trace`, as commit 4597f00 recorded it, with what that commit made of it.
CACHED = Path(__file__).parent / "version-1-cached"


@pytest.fixture
def part(output):
    shutil.copytree(STORED, output)
    return min(output.iterdir())


def test_a_trace_of_version_1_opens():
    trace, calls = read_trace(STORED), calls_in(STORED)

    assert (trace.nodes, trace.warnings) == (["node0", "node1"], [])
    assert dict(calls.group_by("call").len().rows()) == {"open": 24, "pread": 48, "close": 24}
    assert sorted(trace.paths) == [f"/tmp/dataset/{number}.bin" for number in range(6)]
    assert set(calls.filter(call="pread").select("offset", "size", "result").rows()) == {
        (0, 4096, 1000),
        (1000, 4096, 0),
    }
    assert calls["start"].is_between(trace.parts[0].started, trace.parts[1].ended).all()
    assert len(trace.samples) == 2


def test_a_trace_of_a_cached_job_opens_whole(tmp_path):
    then = json.loads((CACHED / "calls.json").read_text())
    trace, calls = read_trace(CACHED), calls_in(CACHED)

    assert (trace.nodes, trace.warnings, len(trace.samples)) == (["node0", "node1"], [], 2)
    assert sorted(map(list, calls.select(then["columns"]).rows())) == then["rows"]
    assert {"local", "peer"} <= set(calls["origin"])
    done = milkweed("report", CACHED, "-o", tmp_path / "page.html")
    assert (done.returncode, done.stderr) == (0, "")
    assert "2 nodes read 23.4 KiB from 6 files (5.9 KiB) in 2 epochs" in " ".join(
        done.stdout.split()
    )


@pytest.mark.parametrize(("length", "kept"), [(0, 0), (30, 0), (BLOCK_BYTES + 11 * 64 + 20, 8)])
def test_a_cut_file_gives_what_is_before_the_cut(part, output, length, kept):
    with (part / "calls.bin").open("r+b") as file:
        file.truncate(length)

    trace = read_trace(output)
    assert trace.events.height == CALLS_A_NODE + kept
    assert "calls.bin" in trace.warnings[0]


@pytest.mark.parametrize("name", ["part.json", "samples.jsonl", "calls.bin"])
def test_a_damaged_beginning_loses_no_call(part, output, name):
    with (part / name).open("r+b") as file:
        file.write(b"\xff" * 20)

    trace = read_trace(output)
    assert trace.events.height == 2 * CALLS_A_NODE
    assert name in trace.warnings[0]


def test_noise_is_dropped_and_its_neighbours_kept(part, output):
    original = (part / "calls.bin").read_bytes()
    whole = calls_in(output).select("start", "call", "result")
    for seed in range(30):
        chance = random.Random(seed)
        at = BLOCK_BYTES + 64 * chance.randrange(1, 50)
        (part / "calls.bin").write_bytes(
            original[:at] + chance.randbytes(256) + original[at + 256 :]
        )

        left = calls_in(output).select("start", "call", "result")
        assert set(left.rows()) < set(whole.rows())
        assert left.height >= whole.height - 4
        assert "damaged" in read_trace(output).warnings[0]


def test_a_part_that_never_ended_says_where_its_records_are(part, output):
    (part / "calls.bin").unlink()
    (part / "part.json").write_text('{"version": 1, "node": "a", "host": "a", "buffer": "/absent"}')

    trace = read_trace(output)
    assert trace.events.height == CALLS_A_NODE
    assert "a:/absent" in trace.warnings[0]


def test_a_newer_format_is_refused(part, output):
    with (part / "calls.bin").open("r+b") as file:
        file.seek(Header.version.offset)
        file.write(b"\2")

    with pytest.raises(UsageError, match="format 2"):
        read_trace(output)
