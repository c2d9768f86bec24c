"""What tracing costs a job, what a large report costs, and how well savings are predicted.

python benchmarks/tracing.py [calls] [images] [report] [savings]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

HERE = Path(__file__).parent
MILKWEED = [sys.executable, "-m", "milkweed"]
ROUNDS = 300_000

IMAGE_JOB = """
import sys, time, pathlib, numpy, torch
from PIL import Image
class Images:
    paths = sorted(pathlib.Path(sys.argv[1]).iterdir())
    def __len__(self): return len(self.paths)
    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            return torch.from_numpy(numpy.array(image.convert("RGB").resize((224, 224))))
torch.set_num_threads(1)
loader = torch.utils.data.DataLoader(Images(), batch_size=20, shuffle=True)
for _ in sys.stdin:
    began = time.process_time()
    for batch in loader: pass
    print(time.process_time() - began, flush=True)
"""


def words(*parts):
    return [str(part) for part in parts]


def traced(dataset, output, *options):
    return [*MILKWEED, "trace", "-o", output, *options, dataset, "--"]


def loop_program(folder):
    program = folder / "loop"
    subprocess.run(["cc", "-O2", "-o", program, HERE / "tracing_calls.c"], check=True)
    return program


def calls(folder):
    loop, file = loop_program(folder), folder / "data" / "train" / "n01440764_10026.JPEG"
    file.parent.mkdir(parents=True)
    file.write_bytes(bytes(ROUNDS))
    print(f"{'ns a call':<12}{'plain':>8}{'traced':>8}{'added':>8}")
    for call in ["pread", "read", "fread", "stat", "open+close"]:
        command = [loop, call, ROUNDS, file]
        pairs = [
            [
                float(subprocess.check_output(words(*prefix, *command))) / len(call.split("+"))
                for prefix in ([], traced(folder / "data", folder / "trace"))
            ]
            for _ in range(5)
        ]
        plain, slower = (median(times) for times in zip(*pairs, strict=True))
        print(f"{call:<12}{plain:8.0f}{slower:8.0f}{slower - plain:8.0f}")


def images(folder):
    """Two live jobs take turns at an epoch, so that the machine's drift falls on both."""
    import numpy
    from PIL import Image

    data = folder / "data"
    data.mkdir()
    for index in range(40):
        noise = numpy.random.default_rng(index).integers(0, 256, (125, 166, 3), numpy.uint8)
        Image.fromarray(noise).resize((500, 375)).save(data / f"{index}.jpg", quality=90)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    # Otherwise malloc returns memory to the kernel or not, by the luck of each process's layout.
    steady = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}
    ratios = []
    for _ in range(3):
        jobs = [
            subprocess.Popen(
                words(*prefix, sys.executable, "-c", IMAGE_JOB, data),
                env=os.environ | steady,
                **pipes,
            )
            for prefix in ([], traced(data, folder / "trace"))
        ]
        for turn in range(32):
            seconds = {}
            for job in jobs[:: 1 if turn % 2 else -1]:
                job.stdin.write("\n")
                seconds[job] = float(job.stdout.readline())
            ratios += [seconds[jobs[1]] / seconds[jobs[0]]] if turn >= 2 else []
        for job in jobs:
            job.communicate()
    low, middle, high = (ratio - 1 for ratio in quantiles(ratios))
    size = median(path.stat().st_size for path in data.iterdir()) / 1024
    print(
        f"loading {size:.0f} KiB JPEGs, traced: {middle:+.2%} (quartiles {low:+.2%}, {high:+.2%})"
    )


def report(folder):
    """Ten million real calls, on as many names as ImageNet has; and as many reads of one file."""
    loop, data = loop_program(folder), folder / "data"
    (data / "real").mkdir(parents=True)
    for index in range(1280):
        (data / "real" / f"image_{index:08}.JPEG").write_bytes(bytes(400))
    for index in range(1000):
        (data / f"n{index:08}").symlink_to("real")
    (data / "one").write_bytes(bytes(2_500_000))
    jobs = {
        "1.28 million files": ["images", 500_000, data, 1000, 1280],
        "one file": ["read", 2_500_000, data / "one"],
    }
    for name, arguments in jobs.items():
        output = folder / name
        nodes = [
            subprocess.Popen(
                words(*traced(data, output, "--node", f"node{node}"), loop, *arguments),
                stdout=subprocess.DEVNULL,
            )
            for node in range(4)
        ]
        assert [node.wait() for node in nodes] == [0] * 4
        began = time.perf_counter()
        process = subprocess.Popen([*MILKWEED, "report", output], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        print(
            f"report on 10 million calls, {name}: {time.perf_counter() - began:.1f} s, "
            f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB, "
            f"a page of {(output / 'report.html').stat().st_size / 1e6:.1f} MB"
        )


def savings(folder):
    """Predicts from a run without the cache; then runs with it, on a source that counts its bytes."""
    from rig import new_cluster, publish, slow_source
    from testbed import MIB, finish_all, make_dataset
    from traced_jobs import analysed, workload_commands

    def run(data, order, is_cached):
        with slow_source(data, mib_per_s=50) as (source, load), new_cluster() as cluster:
            trace = cluster.folder / "trace"
            for node, command in enumerate(workload_commands(source, cluster.folder, order, 4)):
                if is_cached:
                    options = ["--memory", "8M", "--trace", trace]
                    cluster.node(source, command, node, 4, "12M", options)
                else:
                    cluster.start([*traced(source, trace, "--node", node), *command])
            finish_all(cluster.processes)
            return analysed(trace, cache_sizes=[12 * MIB], memory=8 * MIB), load().bytes

    rows = []
    for count, size in [(48, 2 << 20), (1600, 60 << 10)]:
        data = make_dataset(folder / f"data-{count}", count, size)
        for order in ["own-order", "in-step", "reshuffled-shard"]:
            (plain, all_bytes), (cached, counted) = run(data, order, False), run(data, order, True)
            (predicted,) = plain.savings.asked
            rows.append(
                {
                    "job": f"{count} x {size >> 10} KiB, {order}",
                    "MiB reported": round(cached.bytes_from_source / MIB, 1),
                    "MiB counted": round(counted / MIB, 1),
                    "saving predicted": f"{predicted.saved:.1%}",
                    "saving counted": f"{1 - counted / all_bytes:.1%}",
                    "s without": round(plain.seconds, 1),
                    "s with": round(cached.seconds, 1),
                }
            )
    publish("predictions", rows, "job", "s with", "job")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (calls, images, report, savings)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"no benchmark named {unknown.pop()}: choose from {', '.join(parts)}")
    for chosen in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory(prefix="tracing-") as scratch_folder:
            parts[chosen](Path(scratch_folder))
