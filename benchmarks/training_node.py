"""One node of training.py: a real tf.data pipeline over TFRecords, and an emulated accelerator.

    training_node.py DIRECTORY SEED STEP_SECONDS BATCH EPOCHS STEPS_AN_EPOCH IN_STEP

As in MLPerf Storage, a step is a sleep, and nothing is decoded. It prints a line when it is ready, and
after each step if IN_STEP, and then waits for one. Its last line is a JSON list of the epochs' seconds.
"""

import json
import sys
import time

sys.modules["keras"] = None  # unused, and much of an import that every node of every run repeats
import tensorflow as tf  # noqa: E402


def wait_for_the_others():
    print(flush=True)
    sys.stdin.readline()


def batches(directory, seed, batch, epochs):
    shards = tf.data.Dataset.list_files(f"{directory}/*.tfrecord", seed=seed).repeat(epochs)
    records = shards.interleave(
        lambda path: tf.data.TFRecordDataset(path, buffer_size=256 << 10), 2, num_parallel_calls=2
    )
    features = {"image": tf.io.FixedLenFeature([], tf.string)}
    parsed = records.batch(batch).map(lambda batch: tf.io.parse_example(batch, features))
    # The pixels stay in TensorFlow, as they would on their way to a GPU.
    return parsed.map(lambda batch: tf.strings.length(batch["image"])).prefetch(8)


def train(directory, seed, step_seconds, batch, epochs, steps, in_step):
    dataset, seconds = batches(directory, seed, batch, epochs), []
    wait_for_the_others()
    started = time.perf_counter()
    for step, _ in enumerate(dataset.as_numpy_iterator(), 1):
        time.sleep(step_seconds)
        if in_step:
            wait_for_the_others()
        if step % steps == 0:
            seconds.append(time.perf_counter() - started)
            started += seconds[-1]
    assert len(seconds) == epochs
    return seconds


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1], *map(json.loads, sys.argv[2:]))), flush=True)
