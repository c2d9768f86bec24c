"""--stats and --log, where they name something other than a plain file."""

import json
import os

import pytest
from testbed import MIB, workload


@pytest.mark.parametrize("name", ["pipe", "pipe.prom"])
def test_a_named_pipe_gets_the_final_counters_once(cluster, shards, name):
    os.mkfifo(pipe := cluster.folder / name)
    reader = cluster.start(["cat", pipe])
    node = cluster.node(shards, workload(shards), options=["--stats", pipe])
    node.finish(30)
    lines = reader.finish(30).splitlines()
    [line] = [line for line in lines if "bytes_from_source" in line and "TYPE" not in line]
    assert str(24 * MIB) in line and "cannot write" not in node.stderr


@pytest.mark.parametrize("stalled", [False, True])
def test_a_pipe_that_is_not_read_costs_a_warning(cluster, shards, stalled):
    os.mkfifo(pipe := cluster.folder / "pipe")
    with open(os.open(pipe, os.O_RDWR | os.O_NONBLOCK), "wb", buffering=0) as held:
        while held.write(bytes(4096)):
            pass
        if not stalled:
            held.close()
        node = cluster.node(shards, ["true"], options=["--stats", pipe])
        node.finish(30)
    cause = "its reader takes nothing" if stalled else "it has no reader"
    assert f"cannot write {pipe}: {cause}" in node.stderr


def test_counters_on_stdout_follow_the_command_s_output(cluster, shards):
    node = cluster.node(shards, ["echo", "trained"], options=["--stats", "/dev/stdout"])
    output, counters = node.finish().splitlines()
    assert (output, json.loads(counters)["bytes_from_source"]) == ("trained", 0)


def test_a_log_that_nobody_reads_stops_nothing(cluster, shards):
    os.mkfifo(pipe := cluster.folder / "pipe")
    cluster.node(shards, workload(shards), options=["--log", pipe]).finish(60)
    assert cluster.stats()["bytes_from_source"] == 24 * MIB


def test_a_log_can_be_a_named_pipe(cluster, shards):
    os.mkfifo(pipe := cluster.folder / "pipe")
    reader = cluster.start(["cat", pipe])
    cluster.node(shards, workload(shards), options=["--log", pipe]).finish()
    assert "INFO serving" in reader.finish(30)


def test_a_log_that_cannot_be_written_costs_a_warning(cluster, shards):
    (log := cluster.folder / "link").symlink_to("nowhere/log")
    node = cluster.node(shards, workload(shards), options=["--log", log])
    node.finish()
    assert f"cannot write {log}: No such file or directory" in node.stderr


def test_a_log_on_stdout_shares_it_with_the_command(cluster, shards):
    command = ["sh", "-c", f"echo begun; cat {shards}/*/* > /dev/null; echo trained"]
    lines = cluster.node(shards, command, options=["--log", "/dev/stdout"]).finish().splitlines()
    assert {"begun", "trained"} < set(lines) and any(line.endswith("serving") for line in lines)
