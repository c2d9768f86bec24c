"""A real Horovod job of four ranks on two simulated nodes, without milkweed and with it.

    python benchmarks/horovod_job.py ENVIRONMENT

Unless ENVIRONMENT has Horovod, that is built there, against an old TensorFlow that it compiles with.
Needs Python 3.11, FUSE, cmake, Open MPI with its headers, Pillow and the `report` extra.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from rig import HERE, RESULTS, new_cluster, publish, slow_source
from testbed import MILKWEED

EXAMPLES, LATENCY_US = HERE.parent / "examples", 5000
BUILD = {f"HOROVOD_WITH_{part}": "1" for part in ("TENSORFLOW", "MPI")}
BUILD |= {f"HOROVOD_WITHOUT_{part}": "1" for part in ("PYTORCH", "MXNET", "GLOO")}
MPIRUN = [
    "mpirun",
    "-np",
    4,
    "-H",
    "node1:2,node2:2",
    "--bind-to",
    "none",
    "-x",
    "HOROVOD_TIMELINE",
]


def build(environment):
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    install = [environment / "bin/pip", "install"]
    subprocess.run([*install, "tensorflow-cpu==2.13.*", "wheel", "packaging"], check=True)
    horovod = [*install, "--no-build-isolation", "horovod==0.28.1"]
    subprocess.run(horovod, env=os.environ | BUILD, check=True)


def train(cluster, environment, images, is_cached):
    """Both runs are traced, and rank 0's timeline goes into the trace."""
    trace = cluster.folder / (way := "milkweed" if is_cached else "no cache")
    (trace / "timelines").mkdir(parents=True)
    wrapper = [*MILKWEED, *(["run", "--trace"] if is_cached else ["trace", "-o"]), trace]
    with slow_source(images, LATENCY_US) as (source, load):
        command = [environment / "bin/python", EXAMPLES / "mpi/train_with_horovod.py", source]
        words = [
            HERE.parent / "scripts/simulated-cluster",
            *MPIRUN,
            *wrapper,
            source,
            "--",
            *command,
        ]
        output = cluster.start(words, {"HOROVOD_TIMELINE": f"{trace}/timelines/0.json"}).finish(600)
        losses, seconds = zip(*re.findall(r"loss (\S+) in (\S+) s", output), strict=True)
        return {
            "way": way,
            "opens at the source": load().opens,
            "first epoch, s": float(seconds[0]),
            "last epoch, s": float(seconds[-1]),
            "last loss": losses[-1],
        }


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if not ((home := Path(sys.argv[1]).absolute()) / "bin/horovodrun").exists():
        build(home)
    with new_cluster() as scratch:
        sample = scratch.folder / "images"
        scratch.start([sys.executable, EXAMPLES / "make_sample.py", "images", sample]).finish()
        rows = [train(scratch, home, sample, is_cached) for is_cached in (False, True)]
        publish("horovod", rows, "way", "last epoch, s", "way")
        traces = [scratch.folder / row["way"] for row in rows]
        subprocess.run(
            [*MILKWEED, "report", *traces, "-o", RESULTS / "horovod-report.html"], check=True
        )
