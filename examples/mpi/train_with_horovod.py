"""A small Keras model, trained by Horovod on PNG files in class folders. Rank 0 prints each epoch."""

import sys
import time
from pathlib import Path

import horovod.tensorflow.keras as hvd
import tensorflow as tf

EPOCHS, BATCH = 3, 8

hvd.init()
tf.keras.utils.set_random_seed(0)
files = sorted(Path(sys.argv[1]).glob("*/*.png"))
samples = [str(file) for file in files], [int(file.parent.name) for file in files]
dataset = (
    tf.data.Dataset.from_tensor_slices(samples)
    .shuffle(len(files), seed=0)
    .shard(hvd.size(), hvd.rank())
    .map(lambda path, label: (tf.io.decode_png(tf.io.read_file(path), 1) / 255, label))
    .batch(BATCH)
    .prefetch(2)
)
model = tf.keras.Sequential([tf.keras.layers.Reshape([28 * 28]), tf.keras.layers.Dense(10)])
model.build([None, 28, 28, 1])
optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.legacy.SGD(0.1))
model.compile(optimizer, tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))


class Progress(tf.keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs):
        self.started = time.monotonic()

    def on_epoch_end(self, epoch, logs):
        if hvd.rank() == 0:
            seconds = time.monotonic() - self.started
            print(f"epoch {epoch + 1}: loss {logs['loss']:.8f} in {seconds:.2f} s", flush=True)


callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), Progress()]
model.fit(dataset, epochs=EPOCHS, callbacks=callbacks, verbose=0)
