"""A job is crowded by its own processors and its own quota, not by the node's load."""

import os

import pytest

from milkweed.reading.policy.contention import CpuContention

NODE, TICKS = range(8), os.sysconf("SC_CLK_TCK")


def write_load(proc, look, idle, runnable):
    lines = [f"cpu{n} 1 1 1 {500 + look * TICKS * (n in idle)} 0 0" for n in NODE]
    (proc / "stat").write_text("\n".join(["cpu  9 9 9 9 9 9", *lines, "ctxt 7"]))
    (proc / "loadavg").write_text(f"1.0 1.0 1.0 {runnable + 1}/300 77\n")


@pytest.mark.parametrize(
    ("ours", "idle", "runnable", "is_contended"),
    [
        (NODE, [], [13, 8], True),
        (NODE, [], [8, 8], False),
        (NODE, [3], [13, 13], False),
        ([0, 1], NODE[2:], [5, 5], True),  # on a node that is otherwise idle
        ([0, 1], [], [8, 8], False),  # one busy thread a core, ours and the others'
        ([0, 1], [1], [40, 40], False),  # the queue is another job's
    ],
)
def test_a_crowd_is_a_queue_and_no_idle_time(
    tmp_path, monkeypatch, ours, idle, runnable, is_contended
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(ours))
    assert not CpuContention(1, tmp_path).look()
    write_load(tmp_path, 0, idle, 0)
    contention = CpuContention(1, tmp_path)
    for look, threads in enumerate(runnable, 1):
        write_load(tmp_path, look, idle, threads)
        verdict = contention.look()
    assert verdict == is_contended


@pytest.mark.parametrize(
    ("membership", "limited"),
    [("0::/pod/step", "pod"), ("3:cpu,cpuacct:/pod/step", "cpu/pod/step")],
)
def test_a_quota_that_has_run_out_is_a_crowd(tmp_path, membership, limited):
    for directory in ("self", limited):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "self/cgroup").write_text(f"{membership}\n")
    (figures := tmp_path / limited / "cpu.stat").write_text("nr_periods 50\nnr_throttled 7\n")
    contention = CpuContention(1, tmp_path, tmp_path)
    assert not contention.look()
    figures.write_text("nr_periods 52\nnr_throttled 8\n")
    assert contention.look() and not contention.look()
