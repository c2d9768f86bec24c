"""The preloaded library, inside real processes."""

import ctypes.util
import os
import re
import subprocess
import time

import pytest
from testbed import python
from traced_jobs import built, calls_in, needs, record, slow_source

from milkweed.abi.libraries import library

pytestmark = needs("polars", programs=["cc"])
UNRECORDED = {"dup", "dup2", "dup3", "fcntl", "fcntl64", "close_range", "closefrom"}


def symbols(*flags):
    return subprocess.check_output(["nm", "-D", *flags, library("tracer")], text=True)


def test_each_symbol_is_recorded_with_its_offset_and_result(data, output):
    printed = record(data, output, [built("every_call.c"), data])

    rows = [line.split() for line in printed.splitlines()]
    expected = [(call, int(offset), int(result)) for _, call, offset, result, _ in rows]
    assert calls_in(output).select("call", "offset", "result").rows() == expected
    exported = set(re.findall(r" T (?!milkweed_m)(\w+)", symbols("--defined-only")))
    untried = exported - {row[0] for row in rows} - UNRECORDED
    assert {name for name in untried if "scanf" not in name} == {"milkweed_trace_served"}


def test_results_and_errno_are_as_without_the_tracer(data, output):
    def without_addresses(printed):
        return re.sub(r"\d{9,}", "ADDRESS", printed)

    original = (data / "file").read_bytes()
    plain = subprocess.check_output([built("every_call.c"), data], text=True)
    (data / "file").write_bytes(original)

    traced = record(data, output, [built("every_call.c"), data])

    assert without_addresses(traced) == without_addresses(plain)


def test_it_needs_no_symbol_newer_than_glibc_2_17():
    versions = re.findall(r"GLIBC_2\.(\d+)", symbols("--undefined-only"))
    assert max(map(int, versions)) <= 17


@pytest.mark.parametrize(
    "way", ["exit", "exec", "killed", "clone", "vfork", "threads", "signals", "closing", "dup"]
)
def test_no_read_is_lost_or_invented(data, output, way):
    made = int(record(data, output, [built("rough_process.c"), way, data / "file"]))

    calls = calls_in(output)
    assert calls.filter(call="pread", result=1, path=str(data / "file")).height == made
    assert set(calls["call"]) <= {"open", "close", "pread"}


def test_processes_threads_and_ranks_are_told_apart(data, output):
    code = """
        import os, sys, threading
        def look():
            os.stat(sys.argv[1])
            print(os.getpid(), threading.get_native_id(), flush=True)
        look()
        thread = threading.Thread(target=look); thread.start(); thread.join()
        os.wait() if os.fork() else look()
    """
    printed = record(data, output, python(code, data / "file"), env={"RANK": "7"})

    expected = [(*map(int, line.split()), 7) for line in printed.splitlines()]
    assert calls_in(output).select("process", "thread", "rank").rows() == expected


def test_start_and_duration_are_the_call_s(tmp_path, output):
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow" / "file").write_text("x")
    before = time.time_ns()
    record(
        tmp_path / "slow", output, ["head", "-c1", tmp_path / "slow/file"], env=slow_source(50_000)
    )

    (read,) = calls_in(output).filter(call="read").rows(named=True)
    assert read["duration"] >= 50_000_000
    assert before < read["start"] < time.time_ns() - read["duration"]


def test_a_descriptor_is_followed_across_exec(data, output):
    record(data, output, ["sh", "-c", f"wc -l < {data}/file"])

    assert calls_in(output).filter(call="read", path=str(data / "file"))["result"].sum() == 1000


def test_calls_before_the_constructor_are_recorded(data, output):
    early = {"LD_PRELOAD": str(built("early_reader.c", "-shared", "-fPIC"))}
    record(data, output, ["true"], env=early | {"EARLY_FILE": str(data / "file")})

    assert list(calls_in(output)["call"]) == ["open", "read", "close"]


def test_it_runs_beside_jemalloc(data, output):
    if not (jemalloc := ctypes.util.find_library("jemalloc")):
        pytest.skip("libjemalloc not installed")
    command = [built("rough_process.c"), "threads", data / "file"]
    made = int(record(data, output, command, env={"LD_PRELOAD": jemalloc}, everywhere=True))

    assert calls_in(output).filter(call="pread").height == made


def test_every_spelling_of_a_path_is_one_name(data, output, tmp_path):
    link = tmp_path / "link"
    link.symlink_to(data)
    (tmp_path / "link-too").write_text("a neighbour, with the dataset's name as its prefix")
    code = """
        import os, sys
        os.chdir(sys.argv[1])
        for path in "link/file", "data/./file", "data/../data//file", os.path.abspath("data/file"):
            os.stat(path)
        os.stat("link-too")
        os.stat("data/../link-too")
        os.stat("data/file", dir_fd=os.open(".", os.O_RDONLY))
        os.stat("file", dir_fd=os.open("link", os.O_RDONLY))
    """
    record(link, output, python(code, tmp_path))

    assert list(calls_in(output).filter(call="stat")["path"]) == [str(link / "file")] * 6


@pytest.mark.parametrize("length", [62, 63, 64, 126, 4095])
def test_names_of_any_length_are_whole(output, length):
    path = ("/" + "n" * 29) * 140
    path = path[: length - 1] + "z"
    record(
        output, output, python("import os, sys; os.path.exists(sys.argv[1])", path), everywhere=True
    )

    assert path in calls_in(output)["path"]


def test_other_files_are_recorded_only_when_asked(data, tmp_path):
    for everywhere in (False, True):
        trace = tmp_path / f"trace-{everywhere}"
        record(data, trace, ["cat", data / "file", __file__], everywhere=everywhere)
        assert (__file__ in calls_in(trace)["path"]) == everywhere


def test_reads_inherit_their_open_s_origin_unless_the_shim_says(data, output):
    code = """
        import os, sys
        file = os.open(sys.argv[1], os.O_RDONLY)
        for offset in 0, 1, 2:
            os.pread(file, 1, offset)
        os.stat(sys.argv[1])
    """
    shim = {"LD_PRELOAD": str(built("serving_shim.c", "-shared", "-fPIC"))}
    record(data, output, python(code, data / "file"), env=shim)

    assert list(calls_in(output)["origin"]) == ["peer", "peer", "local", "peer", "direct"]


@pytest.mark.parametrize("buffer", [None, "/absent", __file__])
def test_without_a_buffer_it_only_passes_calls_on(data, buffer):
    env = {**os.environ, "LD_PRELOAD": str(library("tracer"))}
    env |= {"MILKWEED_TRACE_FILE": buffer} if buffer else {}

    assert subprocess.check_output(["cat", data / "file"], env=env) == (data / "file").read_bytes()
