"""Whatever a name holds, and whatever has become of stdout, each command prints safely."""

import os
import shutil
import signal
import subprocess

import pytest
from testbed import HERE, MILKWEED

TRACE = HERE / "tracing/format/version-1"
ODD = os.fsdecode(b"a\x1b[2J\r\n\xc2\x9b\xffz")
SPELLED = r"a\x1b[2J\r\n\x9b\xffz"
PRINTING = {
    "nothing": "",
    "help": "--help",
    "version": "--version",
    "a command's help": "run --help",
    "dry run": "run --dry-run {data}",
    "status": "status",
    "status as JSON": "status --json",
    "clean": "clean",
    "report": "report {trace} --format json -o report.json",
}


@pytest.fixture
def milkweed(cluster):
    data = cluster.folder / ODD / "data"
    data.mkdir(parents=True)
    (data / ODD).write_text("content")
    places = {"data": data, "file": data / ODD, "odd": data.parent, "trace": TRACE}
    variables = {"MILKWEED_CACHE": f"{data.parent}/cache:64M", "PYTHONUTF8": "1"}
    variables["HOME"] = str(cluster.folder)

    def milkweed(line, before=(), **streams):
        return subprocess.run(
            [*before, *MILKWEED, *(word.format(**places) for word in line.split())],
            env=os.environ | variables,
            cwd=cluster.folder,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams,
        )

    return milkweed


def redirecting(how):
    return ["sh", "-c", f'exec "$@" {how}', "-"]


@pytest.mark.parametrize("command", PRINTING)
def test_a_full_stdout_is_one_line_and_a_failure(milkweed, command):
    done = milkweed(PRINTING[command], redirecting(">/dev/full"))
    assert done.returncode == 125
    assert done.stderr == b"milkweed: cannot write to stdout: No space left on device\n"


@pytest.mark.parametrize("command", ["help", "version", "status", "report"])
def test_a_closed_stdout_is_too(milkweed, command):
    done = milkweed(PRINTING[command], redirecting(">&-"))
    assert done.returncode == 125
    assert done.stderr == b"milkweed: cannot write to stdout: Bad file descriptor\n"


@pytest.mark.parametrize("command", ["help", "version", "status", "report"])
def test_a_pipe_without_a_reader_ends_it_quietly_once_its_work_is_done(milkweed, tmp_path, command):
    reader, writer = os.pipe()
    os.close(reader)
    done = milkweed(PRINTING[command], stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, b"")
    assert (tmp_path / "report.json").exists() == (command == "report")


@pytest.mark.parametrize("how", [">/dev/full 2>&1", ">&- 2>&-"])
@pytest.mark.parametrize(
    ("line", "status"), [("run {data} -- true", 0), ("stage {data}", 0), ("run --no-such", 2)]
)
def test_lost_messages_leave_the_exit_status_alone(milkweed, how, line, status):
    assert milkweed(line, redirecting(how)).returncode == status


def assert_is_escaped(done):
    printed = (done.stdout + done.stderr).decode()
    assert SPELLED in printed
    assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "line",
    [
        "run --dry-run {data}",
        "run {data}/absent -- true",
        "run --config {file} {data} -- true",
        "clean {data}",
        "bench {data}",
        "report {odd}",
        "report {trace} --format parquet -o {odd}/calls",
    ],
)
def test_a_name_is_escaped(milkweed, line):
    assert_is_escaped(milkweed(line))


def test_what_is_cached_is_named_with_escapes(milkweed):
    assert milkweed("stage {data}").returncode == 0
    assert_is_escaped(milkweed("status"))
    assert_is_escaped(milkweed("clean"))


def test_a_traces_name_is_escaped(milkweed, tmp_path):
    shutil.copytree(TRACE, tmp_path / ODD, dirs_exist_ok=True)
    assert_is_escaped(milkweed("report {odd}"))
