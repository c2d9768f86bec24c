"""`milkweed trace`: the buffer, its limits, and the samples."""

import os
import re
import shutil
import signal
import subprocess
import time

import pytest
from testbed import MILKWEED, python
from traced_jobs import built, calls_in, milkweed, needs

from milkweed.abi.libraries import library

pytestmark = needs("polars", programs=["cc"])
READ_OFTEN = """
    import os, sys
    file = os.open(sys.argv[1], os.O_RDONLY)
    print(sum(len(os.pread(file, 1, 0)) for _ in range(20_000)))
"""


def read_trace(directory):
    from milkweed.report.reading import read_trace

    return read_trace(directory)


def dropped(text):
    return int(re.search(r"lacks ([\d,]+) calls", text)[1].replace(",", ""))


def test_input_output_and_status_are_the_command_s(data, output, tmp_path):
    script = f"cat; head -c3 {data}/file; exit 7"
    options = ["-o", output, "--buffer", tmp_path / "buffer"]
    done = milkweed("trace", *options, data, "--", "sh", "-c", script, input="in ")

    assert (done.returncode, done.stdout, done.stderr) == (7, "in 123", "")
    assert calls_in(output).filter(call="read")["result"].sum() == 3
    assert not list((tmp_path / "buffer").iterdir())


def test_python_adds_no_locale_to_the_command_s_environment(data, output):
    bare = {"PATH": os.environ["PATH"]}
    done = milkweed("trace", "-o", output, data, "--", "env", env=bare)

    assert done.returncode == 0
    assert "LC_CTYPE" not in done.stdout


def test_the_variable_stands_for_all(data, output):
    variables = os.environ | {"MILKWEED_TRACE_ALL": "1"}
    milkweed("trace", "-o", output, "--", "cat", data / "file", env=variables)

    assert str(data / "file") in read_trace(output).paths


def test_the_limit_holds_and_every_dropped_call_is_counted(data, output):
    command = python(READ_OFTEN, data / "file")
    done = milkweed("trace", "-o", output, "--limit", "128K", data, "--", *command)

    assert (done.returncode, done.stdout) == (0, "20000\n")
    assert next(output.glob("*/calls.bin")).stat().st_size == 128 << 10
    assert calls_in(output).height + dropped(done.stderr) == 20_001
    assert "size limit" in read_trace(output).warnings[0]


@pytest.mark.parametrize("fills", ["before", "during"])
def test_a_full_disk_costs_records_and_not_the_job(data, output, tmp_path, unshared, fills):
    (disk := tmp_path / "disk").mkdir()
    fill = f"cat /dev/zero > {disk}/filler 2> /dev/null"
    before, during = (fill, ":") if fills == "before" else (":", fill)
    mount = f'mount -t tmpfs -o size=8m none {disk} && {{ {before}; exec "$@"; }}'
    command = ["sh", "-c", f'{during}; exec "$@"', "-", *python(READ_OFTEN, data / "file")]

    in_namespace = [*unshared, "sh", "-c", mount, "-"]
    done = milkweed(
        "trace", "-o", output, "--buffer", disk, data, "--", *command, before=in_namespace
    )

    assert (done.returncode, done.stdout) == (0, "20000\n")
    if fills == "before":
        assert "runs untraced" in done.stderr
    else:
        assert "no room" in done.stderr
        assert calls_in(output).height + dropped(done.stderr) == 20_001


@pytest.mark.parametrize("tiers", [["bad", "good"], ["bad"], ["loop"]])
def test_the_buffer_passes_over_a_bad_tier(data, output, tmp_path, tiers):
    (tmp_path / "bad").touch()
    (tmp_path / "loop").symlink_to("loop")
    (temporary := tmp_path / "temporary").mkdir()
    caches = [f"--cache={tmp_path / tier}/below:1M" for tier in tiers]
    command = ["sh", "-c", f"head -c3 {data}/file; echo $MILKWEED_TRACE_FILE"]
    variables = os.environ | {"TMPDIR": str(temporary)}
    done = milkweed("run", *caches, "--trace", output, data, "--", *command, env=variables)

    assert done.returncode == 0
    assert done.stdout.startswith(f"123{tmp_path / 'good' if 'good' in tiers else temporary}/")
    assert calls_in(output).filter(call="read")["result"].sum() == 3


@pytest.mark.parametrize(
    ("options", "status", "printed", "cause"),
    [([], 0, "ran\n", "runs untraced"), (["--strict"], 125, "", "cannot trace")],
)
def test_with_no_place_for_the_buffer(
    data, output, tmp_path, unshared, options, status, printed, cause
):
    (disk := tmp_path / "disk").mkdir()
    (temporary := tmp_path / "temporary").mkdir()
    mount = "mount -t tmpfs -o size=8k none $d; echo > $d/filler"
    tiny = f'for d in {disk} {temporary}; do {mount}; done; exec "$@"'
    words = ["run", *options, f"--cache={disk}:1M", "--trace", output, data, "--", "echo", "ran"]
    variables = os.environ | {"TMPDIR": str(temporary)}
    done = milkweed(*words, before=[*unshared, "sh", "-c", tiny, "-"], env=variables)

    assert (done.returncode, done.stdout) == (status, printed)
    assert f"{cause}: {disk}: No space left on device; {temporary}: No space" in done.stderr


@pytest.mark.parametrize("words", [["trace", "-o"], ["run", "--cache=cache:1M", "--trace"]])
def test_milkweed_may_be_installed_under_a_name_with_a_space(data, output, tmp_path, words):
    home = tmp_path / "my packages"
    shutil.copytree(library("tracer").parents[1], home / "milkweed")
    variables = os.environ | {"PYTHONPATH": str(home)}
    command = ["sh", "-c", f"head -c3 {data}/file; grep tracer /proc/self/maps"]
    done = milkweed(*words, output, data, "--", *command, env=variables, cwd=tmp_path)

    assert done.returncode == 0 and str(home) in done.stdout
    assert calls_in(output).filter(call="read")["result"].sum() == 3


@pytest.mark.parametrize("words", [["trace", "-o"], ["run", "--cache=cache:1M", "--trace"]])
@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("ALL", "maybe", "MILKWEED_TRACE_ALL: 'maybe' is neither"),
        ("LIMIT", "1K", "MILKWEED_TRACE_LIMIT: '1K' is not between"),
        ("BUFFER", "data/file/below", "Not a directory"),
    ],
)
def test_a_mistaken_variable_is_named(data, output, words, name, value, cause):
    variables = os.environ | {f"MILKWEED_TRACE_{name}": value}
    done = milkweed(*words, output, data, "--", "echo", "ran", env=variables, cwd=data.parent)

    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


@pytest.mark.parametrize("limit", ["-v 1000000", "-f 100000"])
def test_it_records_under_the_job_s_resource_limits(data, output, limit):
    limited = ["sh", "-c", f'ulimit {limit}; exec "$@"', "-"]
    command = python(READ_OFTEN, data / "file")
    done = milkweed("trace", "-o", output, data, "--", *command, before=limited)

    assert (done.returncode, done.stderr) == (0, "")
    assert calls_in(output).height == 20_001


def test_records_outlive_a_kill_of_the_whole_job(data, output, tmp_path):
    command = python(READ_OFTEN + "    sys.stdout.flush(); input()", data / "file")
    words = [
        *MILKWEED,
        "trace",
        "-o",
        output,
        "--buffer",
        tmp_path / "buffer",
        data,
        "--",
        *command,
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(words, start_new_session=True, **pipes) as job:
        job.stdout.readline()
        os.killpg(job.pid, signal.SIGKILL)

    trace = read_trace(output)
    assert trace.events.height == 20_001
    assert "has not ended" in trace.warnings[0]


def test_the_node_and_its_gpus_are_sampled(data, output):
    nvml = built("fake_nvml.c", "-shared", "-fPIC", name="libnvidia-ml.so.1")
    spin = python("import time\nwhile time.process_time() < 0.7: pass")
    before = time.time_ns()
    milkweed(
        "trace",
        "-o",
        output,
        data,
        "--",
        *spin,
        env=os.environ | {"LD_LIBRARY_PATH": str(nvml.parent)},
    )

    (samples,) = read_trace(output).samples.values()
    assert samples.height >= 2
    assert samples["time"].is_between(before, time.time_ns()).all()
    assert samples["cpu"].max() > 0
    assert samples["memory"].min() > 1 << 20
    assert samples.select("gpu_busy", "gpu_memory").row(0) == ([40, 90], [1 << 30, 2 << 30])


def test_a_directory_that_is_used_again_gives_its_last_run(data, output):
    for count in (3, 5):
        milkweed("trace", "-o", output, data, "--", "head", f"-c{count}", data / "file")

    assert calls_in(output).filter(call="read")["result"].sum() == 5
    assert "last run" in read_trace(output).warnings[0]


def test_it_says_when_nothing_was_traced(data, output):
    assert "nothing was traced" in milkweed("trace", "-o", output, data, "--", "true").stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("data -- true", "--output"),
        ("-o out -- true", "name a dataset"),
        ("-o out absent -- true", "No such file"),
        ("-o out data", "after `--`"),
        ("-o data/file data -- true", "not a directory"),
        ("-o data/file/below data -- true", "Not a directory"),
        ("-o out --limit much data -- true", "limit: 'much' is not a size"),
        ("-o out --limit 1K data -- true", "between"),
    ],
)
def test_mistakes_are_named(data, words, cause):
    done = milkweed("trace", *words.split(), cwd=data.parent)

    assert done.returncode == 2
    assert cause in done.stderr
    assert done.stderr.count("\n") == 1
