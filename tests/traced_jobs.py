"""What the tests of the tracer and of the report share."""

import os
import shutil
import subprocess
import tempfile
from contextlib import closing
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from testbed import HERE, MILKWEED, Cluster, finish_all, unshare, workloads

from milkweed.abi.settings import Dataset, Settings
from milkweed.base.sizes import parse_size
from milkweed.tracing.format.layout import CALL_NAMES, ORIGINS
from milkweed.tracing.record.recording import Recording
from milkweed.tracing.record.settings import TraceSettings

QUIET_FRAMEWORKS = {
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "GLOO_SOCKET_IFNAME": "lo",
}


def needs(*modules, programs=()):
    missing = [name for name in modules if not find_spec(name)]
    missing += [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"{', '.join(missing)} not installed")


@cache
def _builds():
    return tempfile.TemporaryDirectory(prefix="milkweed-tests-")


@cache
def built(source, *flags, name=None):
    """Compiles a C file of tests/tracing/record/programs, and returns the result's path."""
    target = Path(_builds().name) / (name or source.removesuffix(".c"))
    code = HERE / "tracing/record/programs" / source
    strict = ["-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-U_FORTIFY_SOURCE", "-fno-builtin"]
    subprocess.run(["cc", *strict, "-o", target, code, *flags, "-ldl", "-pthread"], check=True)
    return target


def slow_source(microseconds):
    """Variables that delay every read of a file below a directory named `slow`."""
    library = built("slow_source.c", "-shared", "-fPIC")
    return {"LD_PRELOAD": str(library), "SLOW_MICROSECONDS": str(microseconds)}


def on_loopback():
    if not shutil.which("ip"):
        pytest.skip("ip not installed")
    return [*unshare("--net"), "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def record(dataset, output, *commands, env=None, status=0, everywhere=False, memory=0):
    """Trace the commands at once, each as a node; give the output of the first."""
    settings = Settings((Dataset(dataset),), tiers=(), memory=memory)
    base = {**os.environ, **QUIET_FRAMEWORKS, **(env or {})}
    recordings = [
        Recording(settings, output, wanted, [output.parent / "buffer"], cached=False).__enter__()
        for wanted in (TraceSettings(everywhere, node=f"node{n}") for n in range(len(commands)))
    ]
    processes = [
        subprocess.Popen(
            [str(word) for word in command],
            env=base | recording.environment(base),
            stdout=subprocess.PIPE,
            text=True,
        )
        for command, recording in zip(commands, recordings, strict=True)
    ]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process, recording in zip(processes, recordings, strict=True):
            process.kill()
            recording.__exit__()
    assert [process.returncode for process in processes] == [status] * len(commands)
    return outputs[0]


def milkweed(*words, before=(), **options):
    command = [str(word) for word in (*before, *MILKWEED, *words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def calls_in(directory):
    """A trace's events in time order, with calls, origins and files by name."""
    import polars as pl

    from milkweed.report.reading import read_trace

    trace = read_trace(directory)
    return trace.events.sort("start").with_columns(
        pl.col("call").replace_strict(CALL_NAMES),
        pl.col("origin").replace_strict({code: name for name, code in ORIGINS.items()}),
        path=pl.lit(trace.paths).gather(pl.col("file")),
    )


def workload_commands(dataset, scratch, order, nodes, epochs=3):
    barriers = tempfile.mkdtemp(dir=scratch)
    return workloads(dataset, nodes, "--order", order, "--epochs", epochs, "--barriers", barriers)


def run_cached(dataset, scratch, commands, cache, window):
    """Run each command as a node of one pool, traced into scratch/cached; give their counters."""
    options = ["--memory", window, "--strict", "--trace", scratch / "cached"]
    with closing(Cluster(scratch)) as cluster:
        for node, command in enumerate(commands):
            cluster.node(dataset, command, node, len(commands), cache, options)
        finish_all(cluster.processes)
    return [cluster.stats(node) for node in range(len(commands))]


def predicted_and_measured(dataset, scratch, order, nodes, cache, window):
    """The saving that a run without the cache predicts, and the one that a run with it has."""
    commands = workload_commands(dataset, scratch, order, nodes)
    record(dataset, scratch / "plain", *commands, memory=parse_size(window))
    plain = analysed(scratch / "plain", cache_sizes=[parse_size(cache)])
    counters = run_cached(
        dataset, scratch, workload_commands(dataset, scratch, order, nodes), cache, window
    )
    from_source = sum(node["bytes_from_source"] for node in counters)
    return plain.savings.asked[0].saved, 1 - from_source / plain.traffic.bytes


def analysed(directory, **options):
    from milkweed.report.analysis import ReportOptions, analyse

    return analyse(directory, ReportOptions(**options))
