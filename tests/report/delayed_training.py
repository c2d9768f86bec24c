"""One of two ranks that train with known delays: RANK=N delayed_training.py DATASET TIMELINES.

In each step, both wait for input and compute.
Rank 1 computes for longer, which rank 0 must wait out in the all-reduce.

Each rank writes what its own clock says of the delays, since a busy machine stretches them.
"""

import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

INPUT, COMPUTE, LATE, STEPS = 0.06, 0.08, 0.06, 12
dataset, timelines = map(Path, sys.argv[1:])
spent = Counter()


class Samples:
    def __init__(self):
        self.paths = sorted(dataset.rglob("*.bin"))

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        began = time.perf_counter()
        self.paths[(2 * index + dist.get_rank()) % len(self.paths)].read_bytes()
        time.sleep(INPUT)
        spent["input"] += time.perf_counter() - began
        return torch.ones(64)


def compute(seconds):
    began = time.perf_counter()
    time.sleep(seconds)
    spent["compute"] += time.perf_counter() - began


def seconds_without_a_core():
    waits = (path.read_text().split()[1] for path in Path("/proc/self/task").glob("*/schedstat"))
    return sum(map(int, waits)) / 1e9


def train(rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{timelines}/meeting", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 4))
    for _ in range(2):  # DDP lays out its buckets during the first steps
        model(torch.ones(1, 64)).sum().backward()
    with torch.profiler.profile() as profiler:
        before = seconds_without_a_core()
        dist.barrier()
        for batch in torch.utils.data.DataLoader(Samples()):
            loss = model(batch).sum()
            compute(COMPUTE + rank * LATE)
            began = time.perf_counter()
            loss.backward()
            spent["communication"] += time.perf_counter() - began
        spent["without a core"] = seconds_without_a_core() - before
    profiler.export_chrome_trace(str(timelines / f"rank{rank}.json"))
    (timelines / f"rank{rank}.clock").write_text(json.dumps(spent))
    dist.destroy_process_group()


if __name__ == "__main__":
    train(int(os.environ["RANK"]))
