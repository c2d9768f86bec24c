"""Exports, and sdlprof's logs."""

import json
import os

import pytest
from testbed import python
from traced_jobs import calls_in, milkweed, record

pl = pytest.importorskip("polars")
from milkweed.report.reading import read_trace  # noqa: E402

NAMES = [b"plain", b'quote", "result": 1', b"two\nlines", b"</script>", "é".encode(), b"latin\xe9"]
JOB = """
    import mmap, os, sys
    for folder, _, names in os.walk(sys.argv[1]):
        for name in names:
            file = os.open(f"{folder}/{name}", os.O_RDWR)
            os.read(file, 4), os.read(file, 4), os.pread(file, 3, 1), os.pwrite(file, b"ab", 2)
            mmap.mmap(file, 5).close(), os.listxattr(file), os.close(file)
"""
COMPARED = ["path", "call", "offset", "size", "result"]


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    data = tmp_path_factory.mktemp("formats") / "data"
    for name in NAMES:
        (path := data / os.fsdecode(name).lstrip("/")).parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(b"0123456789")
    record(data, data.parent / "trace", python(JOB, data), python(JOB, data))
    return data.parent / "trace"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "export"


def exported(trace, form, output):
    done = milkweed("report", trace, "--format", form, "-o", output)
    assert (done.returncode, done.stderr) == (0, "")
    return output


def test_names_are_kept_as_text(trace):
    names = {path.partition("/data/")[2] for path in calls_in(trace).filter(call="read")["path"]}
    assert names == {name.decode() for name in NAMES[:-1]} | {"latin\\xe9"}


def test_parquet_has_every_call(trace, output):
    table = pl.read_parquet(exported(trace, "parquet", output)).sort("start")

    assert table.select(COMPARED).rows() == calls_in(trace).select(COMPARED).rows()
    assert table["duration"].dt.total_nanoseconds().equals(calls_in(trace)["duration"])
    assert set(table.select("node", "tier").rows()) == {("node0", "source"), ("node1", "source")}


def test_perfetto_has_every_call_and_the_samples(trace, output):
    events = json.loads(exported(trace, "perfetto", output).read_text())["traceEvents"]

    slices = [event for event in events if event["ph"] == "X"]
    expected = calls_in(trace).select("call", "path", pl.col("duration") / 1000).rows()
    assert [(each["name"], each["args"]["path"], each["dur"]) for each in slices] == expected
    assert {each["pid"] for each in events} == {each["pid"] for each in events if each["ph"] == "M"}
    assert {"cpu", "memory"} <= {event["name"] for event in events if event["ph"] == "C"}


@pytest.mark.parametrize("form", ["sdlprof-json", "sdlprof-text"])
def test_sdlprof_s_formats_come_back_the_same(trace, output, form):
    def transfers(directory):
        calls = calls_in(directory).filter(
            pl.col("call").is_in(["open", "read", "pread", "pwrite"])
        )
        return sorted(
            calls.with_columns(pl.col("path").str.replace("\n", "\\n")).select(COMPARED).rows()
        )

    exported(trace, form, output)

    assert transfers(output) == transfers(trace)
    assert (read_trace(output).nodes, read_trace(output).warnings) == (["node0", "node1"], [])
    if form == "sdlprof-json":
        lines = [json.loads(line) for line in min(output.iterdir()).read_text().splitlines()]
        keys = {line["sys_call_name"]: list(line) for line in lines}
        assert keys["pread64"] == [
            "sys_call_name",
            "timestamp",
            "fd",
            "counter",
            "offset",
            "result",
            "pid",
        ]


TEXT_LOG = """\
[1000] open64(/data/a) = 1
b) = 3. PID= 9
[1001] socket(2, 1, 0, ..., 4). PID= 9
[1002] read(4, 10, ...,10). PID= 9
[1003] read(3, 10, ...,10). PID= 9
[1004] read(3, 10, ...,4). PID= 9
[1005] pwrite(3, 8, 2, ...,8). PID= 9
[1006] close(3) = 0. PID= 9
[1007] read(3, 1"""
JSON_LOG = """\
{"sys_call_name":"open64","timestamp":1000,"path":"/data/a"
b","result":3,"pid":9}
{"sys_call_name":"socket","timestamp":1001,"domain":2,"type":1,"protocol":0,"result":4,"pid":9}
{"sys_call_name":"read","timestamp":1002,"fd":4,"counter":10,"result":10,"pid":9}
{"sys_call_name":"read","timestamp":1003,"fd":3,"counter":10,"result":10,"pid":9}
{"sys_call_name":"read","timestamp":1004,"fd":3,"counter":10,"result":4,"pid":9}
{"sys_call_name":"pread","timestamp":1005,"fd":3,"counter":8,"offset":2,"result":8,"pid":9}
{"sys_call_name":"close","timestamp":1006,"fd":3,"result":0,"pid":9}
{"sys_call_name":"read","timestamp":1007,"fd"""


@pytest.mark.parametrize(
    ("suffix", "log", "name"),
    [("txt", TEXT_LOG, "/data/a) = 1\nb"), ("json", JSON_LOG, '/data/a"\nb')],
    ids=["text", "json"],
)
def test_sdlprof_s_logs_are_read_with_their_quirks(tmp_path, suffix, log, name):
    (tmp_path / f"log_c1_2_Mon_Jan__2_15:04:05_2023_9.{suffix}").write_text(log)

    trace, calls = read_trace(tmp_path), calls_in(tmp_path)

    assert (trace.nodes, list(trace.paths)) == (["c1_2"], [name])
    assert calls.select("call", "start", "offset", "result").rows() == [
        ("open", 1_000_000, -1, 3),
        ("read", 1_003_000, 0, 10),
        ("read", 1_004_000, 10, 4),
        ("pread", 1_005_000, 2, 8),
        ("close", 1_006_000, -1, 0),
    ]
    assert "1 lines are unreadable" in trace.warnings[0]
    assert "no durations" in milkweed("report", tmp_path).stdout
