"""A damaged trace gives a report or a refusal, and costs by its size, not by what its fields claim.

DAMAGED_TRACES=2000 makes a longer run of the seeded damage.
"""

import ctypes
import gzip
import json
import os
import random
import re
import shutil
import subprocess
from contextlib import suppress

import numpy as np
import pytest
from testbed import HERE, MIB, python

from milkweed.errors import UsageError
from milkweed.report import page, summary
from milkweed.report.analysis import ReportOptions, analyse
from milkweed.report.exports import WRITERS
from milkweed.report.reading import read_trace
from milkweed.tracing.format import layout

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
STORED = [HERE / "tracing/format/version-1", HERE / "tracing/format/version-1-cached"]
ROUNDS = int(os.environ.get("DAMAGED_TRACES", 40))
EDGES = [0, 1, -1, 5 << 20, *((1 << bits) - 1 for bits in (16, 31, 32, 40, 50, 61, 62, 63, 64))]
EDGES += [-(1 << 62), -(1 << 63)]
ODD_JSON = ["1e308", "-1e308", "1e-320", "9" * 400, "null", '""', '"\\u0000"', "[]", "[" * 9999]
ODD_JSON += [json.dumps("/" * 5000), '"\\ud800"', '"/"']
JSON_VALUE = re.compile(rb'(?<![\w"])-?\d[\d.]*|(?<=: )"[^"]*"|null')
TIMELINES = {
    "pytorch.json": {
        "distributedInfo": {"rank": 1},
        "traceEvents": [
            {"ph": "X", "cat": kind, "name": name, "ts": 1000 * at, "dur": 1500}
            for at, (kind, name) in enumerate(
                [("cpu_op", "enumerate(DataLoader)"), ("kernel", "gemm"), ("kernel", "nccl")]
            )
        ],
    },
    "horovod.json": [{"ph": "B", "name": "ALLREDUCE", "ts": 5}, {"ph": "E", "ts": 5000}],
}


def slots_of(path):
    """A view that writes through to the file."""
    return np.memmap(path, np.dtype(layout.Record), "r+", offset=layout.BLOCK_BYTES)


def set_field(array, rows, name, value):
    array[name][rows] = np.array(value % (1 << 64), np.uint64).astype(array[name].dtype)


def damage_records(path, chance):
    slots = slots_of(path)
    calls = np.flatnonzero(np.isin(slots["call"], list(layout.CALLS.values())))
    rows = chance.sample(list(calls), min(chance.choice([1, 3, 999]), len(calls)))
    value = chance.choice([*EDGES, *layout.codes("mmap", "stat", "fread")])
    for names in chance.sample([*slots.dtype.names, *["size result"] * 4], chance.randint(1, 2)):
        for name in names.split():
            set_field(slots, rows, name, value)


def damage_header(path, chance):
    header = np.memmap(path, np.dtype(layout.Header), "r+", shape=1)
    set_field(header, 0, chance.choice(header.dtype.names), chance.choice(EDGES))


def damage_text(path, chance):
    text = path.read_bytes()
    for _ in range(chance.choice([1, 1, 2, 8])):
        if values := list(JSON_VALUE.finditer(text)):
            start, end = chance.choice(values).span()
            text = text[:start] + str(chance.choice(EDGES + ODD_JSON)).encode() + text[end:]
    path.write_bytes(text)


def damage_bytes(path, chance):
    text = path.read_bytes()
    at = chance.randrange(len(text.rstrip(b"\0")) + 1)
    noise = chance.randbytes(chance.choice([1, 8, 300]))
    path.write_bytes(chance.choice([text[:at], text[:at] + noise + text[at + len(noise) :]]))


def damaged(folder, seed):
    chance = random.Random(seed)
    stored = chance.choice(STORED)
    if form := chance.choice([None, None, None, "sdlprof-json", "sdlprof-text"]):
        WRITERS[form](read_trace(stored), folder)
    else:
        shutil.copytree(stored, folder, ignore=shutil.ignore_patterns("calls.json"))
        (folder / "timelines").mkdir()
        for name, content in TIMELINES.items():
            (folder / "timelines" / name).write_text(json.dumps(content))
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in chance.sample(files, chance.randint(1, len(files))):
        ways = (
            [damage_records] * 5 + [damage_header] if path.suffix == ".bin" else [damage_text] * 4
        )
        chance.choice([*ways, damage_bytes])(path, chance)
    return folder


@pytest.mark.parametrize("first", range(0, ROUNDS, 20))
def test_seeded_damage_gives_a_report_or_a_refusal(tmp_path, first):
    reported = 0
    for seed in range(first, first + 20):
        print("seed", seed)
        folder = damaged(tmp_path / str(seed), seed)
        with suppress(UsageError):
            form = list(WRITERS)[seed % len(WRITERS)]
            WRITERS[form](read_trace(folder), tmp_path / form)
            jobs = [analyse(folder, ReportOptions())]
            if seed % 7 == 0:
                jobs.append(jobs[0])
            assert summary.as_text(jobs)
            if seed % 5 == 0:  # Pages are slow to render.
                assert page.render(jobs)
            json.loads(summary.as_json(jobs), parse_constant=pytest.fail)
            reported += 1
    assert reported >= 10


def reads_of(trace):
    for path in trace.glob("*/calls.bin"):
        slots = slots_of(path)
        yield slots, np.isin(slots["call"], layout.READS) & (slots["result"] > 0)


def vast_files(trace):
    for slots, rows in reads_of(trace):
        slots["offset"][rows] = 1 << 49


def vast_reads(trace):
    for slots, rows in reads_of(trace):
        slots["size"][rows] = slots["result"][rows] = 1 << 49


def a_vast_hole(trace):
    path = min(trace.glob("*/calls.bin"))
    with path.open("r+b") as file:
        file.write(bytes(ctypes.sizeof(layout.Header)))
        file.truncate(1 << 40)


def names_without_end(trace):
    path = min(trace.glob("*/calls.bin"))
    path.write_bytes(bytes([layout.TAG_NAME]) * 2 * MIB)


def a_packed_timeline(trace):
    (trace / "timelines").mkdir()
    (trace / "timelines/a.json.gz").write_bytes(gzip.compress(b" " * 4 * MIB) * 256)


def pipes_for_files(trace):
    for path in min(trace.iterdir()).iterdir():
        path.unlink()
        os.mkfifo(path)


def endless_lines(trace):
    log = trace.parent / "logs"
    WRITERS["sdlprof-text"](read_trace(trace), log)
    with min(log.iterdir()).open("ab") as file:
        file.write(b"[1] getxattr(" + b", ," * 20_000 + b". PID= 1\n" + b" \n" * 200_000)
        file.write((b"{" + b'"path": "' * 7000 + b"1}\n") * 20)
    shutil.rmtree(trace)
    log.rename(trace)


@pytest.mark.parametrize(
    "claim",
    [
        *(vast_files, vast_reads, a_vast_hole, names_without_end),
        *(a_packed_timeline, pipes_for_files, endless_lines),
    ],
)
def test_a_claim_costs_little_memory(tmp_path, claim):
    claim(trace := shutil.copytree(STORED[0], tmp_path / "trace"))
    code = """
        import atexit, pathlib, sys
        from milkweed.cli import main
        atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
        main()
    """
    done = subprocess.run(python(code, "report", trace), capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert int(re.search(r"VmHWM:\s*(\d+) kB", done.stdout)[1]) << 10 < 500 * MIB
