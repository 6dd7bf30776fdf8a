"""`stepkit.fit` on the model that races under `Model.fit`, compiled with its defaults."""

from collections.abc import Callable

import keras
import tensorflow as tf

import stepkit
from racers.in_tensorflow import Fitted, Trainer
from racers.workloads import Workload


def run(workload: Workload, lap: Callable[[], None], threads: int = 0, hears_batches: bool = False) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(threads)  # The model is made before stepkit is called.
    model = Fitted(Trainer(workload))
    model.compile()
    on_batch = (lambda batch, logs: None) if hears_batches else None
    laps = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: lap(), on_train_batch_end=on_batch)
    x, *y = workload.examples()
    stepkit.fit(
        model, x, y[0] if y else None, batch_size=workload.batch_size, epochs=10_000, callbacks=[laps], verbose=0
    )
