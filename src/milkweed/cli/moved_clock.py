"""Keeps a preload that moves the clock for the job alone.

Python sleeps until a time that it has read from libc, so under such a preload it may sleep for days.
"""

import os
import sys
import time
from contextlib import suppress

SAVED_PRELOAD = "MILKWEED_PRELOAD_OF_THE_JOB"
NOTICEABLE_NS = 100_000_000


def start_again_if_moved() -> None:
    if preload := os.environ.pop(SAVED_PRELOAD, None):
        os.environ["LD_PRELOAD"] = preload
    elif os.environ.get("LD_PRELOAD") and _is_moved():
        from milkweed.run.command import original_environment

        environment = original_environment()
        environment[SAVED_PRELOAD] = environment.pop("LD_PRELOAD")
        with suppress(OSError):
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _is_moved() -> bool:
    from milkweed.base.clock import monotonic_ns

    before, given, after = monotonic_ns(), time.monotonic_ns(), monotonic_ns()
    return not before - NOTICEABLE_NS <= given <= after + NOTICEABLE_NS
