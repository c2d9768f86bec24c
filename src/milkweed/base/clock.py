"""The kernel's monotonic clock, which all of a node's processes must agree on."""

import ctypes
import os
import time
from collections.abc import Callable


def _past_preloads() -> Callable[[], int]:
    """Returns a reader of libc's own clock, since a preload such as libfaketime may move Python's."""
    read = ctypes.PyDLL("libc.so.6").clock_gettime

    def monotonic_ns() -> int:
        read(time.CLOCK_MONOTONIC, now := (ctypes.c_long * 2)())
        return int(now[0] * 1_000_000_000 + now[1])

    return monotonic_ns


monotonic_ns = _past_preloads() if os.environ.get("LD_PRELOAD") else time.monotonic_ns
