"""A preload that moves the clock, as libfaketime does, changes nothing of ours."""

import subprocess
import time

import pytest
from testbed import python, reads_in
from traced_jobs import calls_in

from milkweed.abi.session import now_ms

MOVED = """
#include <dlfcn.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    return now->tv_sec += 86400, result;
}
#define MOVES(name, Type)                                                           \\
    int name(Type file, struct stat *status) {                                      \\
        int result = ((int (*)(Type, void *))dlsym(RTLD_NEXT, #name))(file, status); \\
        return status->st_mtime += 86400, result;                                   \\
    }
MOVES(fstat, int) MOVES(fstat64, int) MOVES(stat, const char *)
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
    with reads_in(shards) as reads:
        cluster.node(shards, ["sh", "-c", script], options=options).finish()
    assert reads.total() == 1 and cluster.stats()["reads_from_node"] == 3
    starts = calls_in(trace)["start"]
    assert starts.max() - starts.min() < 3600e9


def test_files_whose_times_it_moves_are_still_known(cluster, shards, tomorrow):
    file = min(shards.glob("*/*"))
    look = python("import os, sys; print(os.fstat(os.open(sys.argv[1], 0)).st_mode)", file)
    after_ours = ["sh", "-c", f'LD_PRELOAD="$LD_PRELOAD {tomorrow}" "$@"', "-", *look]
    assert cluster.node(shards, after_ours).finish() == str(file.stat().st_mode)
    node = cluster.node(shards, look, env={"LD_PRELOAD": str(tomorrow)})
    assert node.finish() == str(file.stat().st_mode) and "changed" not in node.stderr


def test_run_ends_in_time_and_its_command_still_has_the_preload(cluster, shards, tomorrow):
    script = f"cat {shards}/*/* {shards}/*/* > /dev/null; date +%s"
    node = cluster.node(shards, ["sh", "-c", script], env={"LD_PRELOAD": str(tomorrow)})
    assert int(node.finish()) > time.time() + 80_000 and cluster.stats()["reads_from_node"] >= 24


def test_a_program_that_imports_us_reads_the_kernel_s_clock(cluster, tomorrow):
    command = python("from milkweed.abi.session import now_ms; print(now_ms())")
    before = now_ms()
    theirs = int(cluster.start(command, {"LD_PRELOAD": str(tomorrow)}).finish())
    assert before <= theirs <= now_ms()
