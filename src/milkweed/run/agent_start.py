"""Starts the agent's process."""

import os
import subprocess
import sys
from pathlib import Path

from milkweed.base.signals import signals_blocked


def start_agent(directory: Path, descriptors: list[int]) -> subprocess.Popen[bytes]:
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    for variable in ("LD_PRELOAD", "LD_AUDIT", "MILKWEED_SESSION"):
        environment.pop(variable, None)
    # The signals stay blocked until the agent has arranged to ignore them.
    with signals_blocked(), open(directory / "errors", "wb") as errors:
        return subprocess.Popen(
            [sys.executable, "-Pm", "milkweed.agent", directory, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            pass_fds=descriptors,
            env=environment,
            start_new_session=True,
            restore_signals=False,
        )
