"""Starts the agent's process: where that is safe, as a fork of ours, which has half its imports."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from milkweed.base.signals import signals_blocked

MODULE = "milkweed.agent"
ARGUMENTS_FIELD = 45  # in /proc/self/stat, after the name: where the command line starts and ends


def start_agent(directory: Path, descriptors: list[int]) -> subprocess.Popen[bytes]:
    arguments = [str(directory), *map(str, descriptors)]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    for variable in ("LD_PRELOAD", "LD_AUDIT", "MILKWEED_SESSION"):
        environment.pop(variable, None)

    def become_the_agent() -> NoReturn:
        """Never returns to Popen, which takes the closing of its pipe for a successful `exec`."""
        try:
            _close_all_but(descriptors)
            _rename(MODULE)
            os.environ.clear()
            os.environ.update(environment)
            from milkweed.agent.process import main

            main(arguments)
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)

    # The signals stay blocked until the agent has arranged to ignore them.
    with signals_blocked(), open(directory / "errors", "wb") as errors:
        return subprocess.Popen(
            [sys.executable, "-Pm", MODULE, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            pass_fds=descriptors,
            env=environment,
            start_new_session=True,
            restore_signals=False,
            preexec_fn=become_the_agent if _is_safe_to_fork() else None,
        )


def _is_safe_to_fork() -> bool:
    """A fork would keep the libraries that were preloaded, and the locks of other threads."""
    is_alone = len(os.listdir("/proc/self/task")) == 1
    return is_alone and not {"LD_PRELOAD", "LD_AUDIT"} & os.environ.keys()


def _close_all_but(descriptors: list[int]) -> None:
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *descriptors}:
        os.closerange(descriptor, descriptor + 1)  # the listing's own is closed already


def _rename(title: str) -> None:
    """For `ps`, and so that `pkill -f train.py` leaves the agent to tidy up."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = map(int, fields[ARGUMENTS_FIELD : ARGUMENTS_FIELD + 2])
    ctypes.memset(start, 0, end - start)
    ctypes.memmove(start, title.encode(), min(len(title), end - start - 1))
