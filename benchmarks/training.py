"""Does training get faster? DistMonarch's evaluation, on simulated nodes and emulated accelerators.

    python benchmarks/training.py [models] [settings] [headlines]

`models` trains each of the six on four nodes, and `settings` runs the thesis's three on four and six.
`headlines` is the part of `models` that the README's plot shows. Needs FUSE, TensorFlow and the
`report` extra. Run it under scripts/simulated-cluster, to keep TensorFlow off the network.
"""

import json
import os
import sys
from contextlib import ExitStack
from functools import cache
from statistics import mean
from subprocess import PIPE

from rig import HERE, new_cluster, publish, slow_source
from testbed import KIB, finish_all

# Images a second in training, on one RTX 2080 with batches of 32: README.md has the sources.
RATES = {
    "LeNet": 15951,
    "AlexNet": 1547,
    "ShuffleNet": 515,
    "ResNet-18": 411,
    "InceptionV3": 133,
    "VGG19": 109,
}
# The thesis has 517 GiB, and caches of 110 or 60 GiB. Here each is 7,680 times smaller.
SHARDS, RECORDS, IMAGE_BYTES, SCALE = 64, 10, 110 * KIB, 7680
EPOCHS, BATCH, MIB_PER_S = 3, 8, 70
WINDOW = "8M"  # for the six shards that tf.data has open at once
SLOWER = 1.5  # than the real steps, so that two cores can feed six nodes
STEPS = SHARDS * RECORDS // BATCH
SWEPT_MODEL = "ResNet-18"
DIFFERENT, SWEEP, SERVER = SETTINGS = ["different models", "a sweep", "parameter server"]
NO_CACHE, ALONE, FULL_COPY, POOLED = "no cache", "each node alone", "a full copy", "milkweed"
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "NO_GCE_CHECK": "true", "TF_ENABLE_ONEDNN_OPTS": "0"}


def write_records(folder):
    import tensorflow as tf

    folder.mkdir()
    for shard in range(SHARDS):
        with tf.io.TFRecordWriter(str(folder / f"{shard:02}.tfrecord")) as writer:
            for _ in range(RECORDS):
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(os.urandom(IMAGE_BYTES))
                writer.write(example.SerializeToString())
    return folder


def start(cluster, way, source, node, nodes, gib, arguments):
    def command(path):
        return [sys.executable, HERE / "training_node.py", path, *map(json.dumps, arguments)]

    pipes = {"stdin": PIPE, "stdout": PIPE}
    if way in (NO_CACHE, FULL_COPY):
        return cluster.start(command(source if way == NO_CACHE else cluster.cache(node)), **pipes)
    size, pool = f"{(gib << 30) // SCALE}", nodes if way == POOLED else 1
    return cluster.node(source, command(source), node, pool, size, ["--memory", WINDOW], **pipes)


def serve(job):
    """Lets the nodes go on whenever all have spoken, as a parameter server does. Gives their epochs."""
    while not (lines := [node.popen.stdout.readline() for node in job])[0].strip():
        assert all(lines), [node.stderr for node in job]
        for node in job:
            node.popen.stdin.write(b"\n")
            node.popen.stdin.flush()
    return [json.loads(line) for line in lines]


@cache
def measure(data, setting, models, way, gib):
    """Times are the means of the nodes'; they leave out imports, and the making of a full copy."""
    with ExitStack() as stack:
        source, load = stack.enter_context(slow_source(data, mib_per_s=MIB_PER_S))
        cluster, nodes, in_step = stack.enter_context(new_cluster()), len(models), setting == SERVER
        if way == FULL_COPY:
            finish_all([cluster.start(["cp", "-r", data, cluster.cache(n)]) for n in range(nodes)])
        steps = [SLOWER * BATCH / RATES[model] for model in models]
        job = [
            start(cluster, way, source, node, nodes, gib, arguments)
            for node, step in enumerate(steps)
            for arguments in [(0 if in_step else node, step, BATCH, EPOCHS, STEPS, in_step)]
        ]
        times = serve(job)
        passes = load().bytes / (SHARDS * RECORDS * IMAGE_BYTES) + nodes * (way == FULL_COPY)

    def busy(epochs):
        shares = (STEPS * step / mean(own[epochs]) for step, own in zip(steps, times, strict=True))
        return f"{mean(shares):.0%}"

    row = {
        "way": way,
        "first epoch, s": round(mean(own[0] for own in times), 2),
        "later epochs, s": round(mean(mean(own[1:]) for own in times), 2),
        "busy in the first": busy(slice(1)),
        "busy later": busy(slice(1, None)),
        "passes": round(passes, 1),
    }
    print(setting, *dict.fromkeys(models), nodes, gib, row, flush=True)
    return row


def models(data):
    """A sweep of each, where the pool holds the data."""
    rows = [
        {"model": model, **measure(data, SWEEP, (model,) * 4, way, gib)}
        for model in RATES
        for way, gib in [(NO_CACHE, 0), (FULL_COPY, 0), (ALONE, 140), (POOLED, 140)]
    ]
    publish("training-models", rows, "model", "later epochs, s", "way")


def headlines(data):
    rows = [
        {"model": model, **measure(data, SWEEP, (model,) * 4, way, gib)}
        for model in ("AlexNet", "ResNet-18", "VGG19")
        for way, gib in [(NO_CACHE, 0), (POOLED, 140)]
    ]
    publish("training-headlines", rows, "model", "later epochs, s", "way")


def settings(data):
    rows = []
    for setting in SETTINGS:
        for nodes in (4, 6):
            chosen = tuple(RATES)[:nodes] if setting == DIFFERENT else (SWEPT_MODEL,) * nodes
            any_size = [measure(data, setting, chosen, way, 0) for way in (NO_CACHE, FULL_COPY)]
            for gib in (110, 60):
                cached = [measure(data, setting, chosen, way, gib) for way in (ALONE, POOLED)]
                name = f"{setting}, {nodes} x {gib}"
                rows += [{"setting": name, **row} for row in any_size + cached]
    publish("training-settings", rows, "setting", "later epochs, s", "way")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (models, settings, headlines)}
    if set(sys.argv[1:]) - set(parts):
        sys.exit(__doc__)
    os.environ |= QUIET
    with new_cluster() as scratch:
        records = write_records(scratch.folder / "records")
        for part in sys.argv[1:] or ["models", "settings"]:
            parts[part](records)
