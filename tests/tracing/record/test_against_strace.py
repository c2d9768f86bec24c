"""Calls and bytes under real loaders, as the kernel saw them in the same run."""

import re
from collections import Counter

import pytest
from testbed import python
from traced_jobs import calls_in, needs, on_loopback, record

pytestmark = needs("polars", programs=["strace"])
SYSTEM_CALLS = {
    "openat": "open",
    "close": "close",
    "read": "read",
    "pread64": "pread",
    "mmap": "mmap",
    "newfstatat": "stat",
    "fstat": "stat",
    "stat": "stat",
    "lstat": "stat",
    "statx": "stat",
}
DATA_LOADER = """
    import pathlib, sys, numpy, torch
    from PIL import Image
    class Images:
        paths = sorted(pathlib.Path(sys.argv[1]).glob("*.png"))
        def __len__(self): return len(self.paths)
        def __getitem__(self, index): return numpy.array(Image.open(self.paths[index]))
    loader = torch.utils.data.DataLoader(Images(), 4, shuffle=True, num_workers=int(sys.argv[2]))
    assert sum(len(batch) for _ in range(2) for batch in loader) == 64
"""
TF_DATA = """
    import sys, tensorflow as tf
    files = tf.data.Dataset.list_files(sys.argv[1] + "/*.png")
    def records(path):
        return tf.data.FixedLengthRecordDataset(path, 1, buffer_size=16384).batch(1 << 20)
    assert len(list(files.take(4).interleave(records, 4, num_parallel_calls=4))) == 4
    assert len(list(files.map(tf.io.read_file, num_parallel_calls=4))) == 32
"""


@pytest.fixture
def images(data):
    import numpy
    from PIL import Image

    for index in range(32):
        pixels = numpy.random.default_rng(index).integers(0, 256, (160, 160, 3), numpy.uint8)
        Image.fromarray(pixels).save(data / f"{index}.png")
    return data


def seen_by_strace(logs):
    calls, read = Counter(), Counter()
    for log in logs:
        for line in log.read_text().splitlines():
            if found := re.match(r"(\w+)\(.*?(/data/\d+\.png).* = (\w+)", line):
                call = SYSTEM_CALLS[found[1]]
                calls[call, found[2]] += 1
                read[found[2]] += int(found[3]) if "read" in call else 0
    return calls, read


def seen_by_tracer(output):
    calls, read = Counter(), Counter()
    for call, path, result in calls_in(output).select("call", "path", "result").rows():
        if call != "access" and (found := re.search(r"/data/\d+\.png", path)):
            calls[call.replace("fstat", "stat"), found[0]] += 1
            read[found[0]] += result if "read" in call else 0
    return calls, read


@pytest.mark.parametrize(
    ("code", "workers"),
    [
        pytest.param(DATA_LOADER, 0, marks=needs("torch", "PIL"), id="0 workers"),
        pytest.param(DATA_LOADER, 4, marks=needs("torch", "PIL"), id="4 workers"),
        pytest.param(TF_DATA, 0, marks=needs("tensorflow", "PIL"), id="tf.data"),
    ],
)
def test_each_file_s_calls_and_bytes_equal_strace_s(images, output, tmp_path, code, workers):
    wanted = ",".join(f"?{name}" for name in SYSTEM_CALLS)
    strace = [
        "strace",
        "--seccomp-bpf",
        "-ff",
        "-y",
        "-s0",
        "-e",
        wanted,
        "-o",
        tmp_path / "strace",
    ]

    record(images, output, [*on_loopback(), *strace, *python(code, images, workers)])

    calls, read = seen_by_tracer(output)
    assert (calls, read) == seen_by_strace(tmp_path.glob("strace.*"))
    assert read.total() >= 32 * 160 * 160 * 3
    print(f"{calls.total()} calls and {read.total()} bytes")
