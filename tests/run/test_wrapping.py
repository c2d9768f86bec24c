"""`milkweed run` wraps a command as `env` does."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from testbed import MILKWEED, python, wait_until, workload

COUNT_SIGNALS = """
    import signal, sys, time
    got = []
    signal.signal(signal.SIGUSR1, lambda *_: got.append(1))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(10 + len(got)))
    print("ready", flush=True)
    while True:
        time.sleep(0.01)
        print(len(got), flush=True)
"""


def test_streams_arguments_and_inherited_descriptors_are_the_commands(cluster, shards):
    reader, writer = os.pipe()
    command = [
        "bash",
        "-c",
        f'cat; printf "[%s]" "$@"; echo extra >&{writer}',
        "-",
        "a b",
        "--",
        "",
    ]
    words = [*MILKWEED, "run", "--cache", cluster.cache(), shards, "--", *command]
    result = subprocess.run(words, input=b"in\xff", capture_output=True, pass_fds=[writer])
    assert (result.returncode, result.stdout) == (0, b"in\xff[a b][--][]")
    assert os.read(reader, 9) == b"extra\n"


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["sh", "-c", "exit 42"], 42),
        (["sh", "-c", "kill -SEGV $$"], -signal.SIGSEGV),
        (["sh", "-c", "kill -KILL $$"], -signal.SIGKILL),
        (["no-such-program"], 127),
        (["/etc/passwd"], 126),
    ],
)
def test_exit_status(cluster, shards, command, status):
    # As for `env`, a directory in PATH that cannot be searched would turn 127 into 126.
    searchable = [each for each in os.get_exec_path() if os.access(each, os.X_OK)]
    node = cluster.node(shards, command, env={"PATH": os.pathsep.join(searchable)})
    assert node.popen.wait(30) == status
    assert "Traceback" not in node.stderr


def test_a_script_without_a_first_line_runs_in_the_shell(cluster, shards):
    script = cluster.folder / "script"
    script.write_text("echo ran $1")
    script.chmod(0o755)
    assert cluster.node(shards, [script, "it"]).finish() == "ran it"


@pytest.mark.parametrize("target", ["run", "group"])
def test_a_signal_arrives_exactly_once(cluster, shards, target):
    node = cluster.node(shards, python(COUNT_SIGNALS))
    wait_until(lambda: "0\n" in node.stdout, "the command")
    for sent in (1, 2):
        (os.kill if target == "run" else os.killpg)(node.popen.pid, signal.SIGUSR1)
        wait_until(lambda n=sent: node.stdout.count(f"{n}\n") > 30, "the signal")
    node.popen.terminate()
    assert node.popen.wait(30) == 12


def test_the_command_sees_the_signals_and_environment_it_would_without_us(cluster, shards):
    command = ["sh", "-c", "grep -E '^Sig(Ign|Blk)' /proc/self/status; env | grep ^LC_; true"]
    before = ["env", "-u", "LC_CTYPE", "-u", "LC_ALL", "LANG=C", "nohup"]
    assert (
        cluster.node(shards, command, before=before).finish()
        == cluster.start([*before, *command]).finish()
    )


def test_an_earlier_preload_is_kept_but_not_given_to_the_agent(cluster, shards):
    puppet = cluster.puppet(shards, env={"LD_PRELOAD": "libanl.so.1"})
    assert "libanl.so" in puppet("Path('/proc/self/maps').read_text()")
    with open(f"/proc/{puppet.process.agent()}/environ", "rb") as variables:
        assert b"LD_PRELOAD" not in variables.read()


@pytest.mark.parametrize("env", [{}, {"LD_PRELOAD": "libanl.so.1"}], ids=["forked", "fresh"])
def test_the_agent_keeps_nothing_of_the_job(cluster, shards, env):
    held = cluster.folder / "held"
    before = ["sh", "-c", f'exec "$@" 7>{held}', "-"]
    puppet = cluster.puppet(shards, env=env, before=before)
    assert puppet("await_cache() or os.readlink('/proc/self/fd/7')") == str(held)
    agent = Path(f"/proc/{puppet.process.agent()}")
    assert not (agent / "fd" / "7").exists() or (agent / "fd" / "7").resolve() != held
    assert os.fsencode(shards) not in (agent / "cmdline").read_bytes()
    assert "libanl" not in (agent / "maps").read_text()
    assert os.getsid(int(agent.name)) == int(agent.name)


def test_modules_of_the_working_directory_do_not_reach_the_agent(cluster, shards):
    (cluster.folder / "numpy.py").write_text("raise SystemExit('not the real one')")
    words = [
        sys.executable,
        "-m",
        "milkweed",
        "run",
        "--strict",
        *cluster.options(),
        shards,
        "--",
        "true",
    ]
    cluster.start(["env", "-C", cluster.folder, *words]).finish()


def test_closed_streams_do_no_harm(cluster, shards):
    before = ["sh", "-c", 'exec "$@" <&- 2>&-', "-"]
    cluster.node(shards, workload(shards, "--epochs", 2), before=before).finish()
    assert cluster.stats()["reads_from_node"] == 24


@pytest.mark.parametrize("killed", [False, True])
def test_nothing_is_left_behind(cluster, shards, killed):
    [puppet] = cluster.puppets(shards, 1)
    session = puppet.process.session()
    if killed:
        puppet.process.popen.kill()
    else:
        puppet.close().finish()
    wait_until(lambda: not puppet.process.pids() and not session.exists(), "the end", 10)


@pytest.mark.parametrize("on_a_terminal", [False, True])
def test_long_work_shows_progress(cluster, on_a_terminal):
    screen, terminal = pty.openpty()
    code = """
        from milkweed.run import progress
        progress.QUIET_SECONDS = progress.FIRST_LINE_SECONDS = 0
        shown = progress.Progress("scanning the dataset", "files")
        for done in (1000, 2000):
            shown.show(done, 5000)
        shown.close()
    """
    streams = {"stderr": terminal} if on_a_terminal else {}
    process = cluster.start(python(code), {"PYTHONUTF8": "1"}, **streams)
    process.finish()
    if on_a_terminal:
        shown = os.read(screen, 1 << 16).decode()
        *_, last, wiped, after = shown.split("\r")
        assert "█" in last and "2,000 of 5,000 files" in last and len(last) < 80
        assert (wiped, after) == (" " * len(last), "")
    else:
        assert (
            process.stderr == "milkweed: scanning the dataset: 1,000 of 5,000 files found so far\n"
        )


def test_a_misspelt_variable_is_pointed_out(cluster, shards):
    variables = {"MILKWEED_CAHCE": "/local", "MILKWEED_SITE_NAME": "x", "MILKWEED_TRACE_ALL": "1"}
    node = cluster.node(shards, ["true"], options=["--quiet"], env=variables)
    node.finish()
    assert node.stderr == "milkweed: MILKWEED_CAHCE is ignored; did you mean MILKWEED_CACHE?\n"
