"""How a command imports TensorFlow."""

import os

from stepkit.base.quiet import quiet_start


def import_tensorflow() -> None:
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    with quiet_start():
        import tensorflow as tf

        tf.config.list_physical_devices()
