"""A preload that moves the clock, as libfaketime does, changes nothing of ours."""

import subprocess

import pytest
from testbed import opens_in, python
from traced_jobs import calls_in

from milkweed.abi.session import now_ms

MOVED = """
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    return now->tv_sec += 86400, result;
}
"""


@pytest.fixture
def tomorrow(cluster):
    words = ["cc", "-xc", "-", "-shared", "-fPIC", "-o", library := cluster.folder / "tomorrow.so"]
    subprocess.run(words, input=MOVED, text=True, check=True)
    return library


def test_reads_stay_cached_and_their_trace_keeps_its_order(cluster, shards, tomorrow):
    read = f"cat {shards}/*/0000000.* > /dev/null"
    script = f'{read}; (export LD_PRELOAD="{tomorrow} $LD_PRELOAD"; {read}; {read}); {read}'
    options = ["--trace", trace := cluster.folder / "trace"]
    with opens_in(shards) as opens:
        cluster.node(shards, ["sh", "-c", script], options=options).finish()
    assert opens.total() == 1 and cluster.stats()["reads_from_node"] == 3
    starts = calls_in(trace)["start"]
    assert starts.max() - starts.min() < 3600e9


def test_run_itself_reads_the_kernel_s_clock(cluster, tomorrow):
    command = python("from milkweed.abi.session import now_ms; print(now_ms())")
    before = now_ms()
    theirs = int(cluster.start(command, {"LD_PRELOAD": str(tomorrow)}).finish())
    assert before <= theirs <= now_ms()
