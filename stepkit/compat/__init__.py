"""Every private name and every patch of TensorFlow or Keras, and what else depends on their versions."""

from stepkit.compat.versions import needing_private_names

with needing_private_names():  # These take some as they are imported.
    from stepkit.compat import patches
    from stepkit.compat.in_keras import keras_training
    from stepkit.compat.in_tensorflow import tf_cluster, tf_graphs, tf_random, tf_runtime, tf_shuffles

__all__ = ["keras_training", "patches", "tf_cluster", "tf_graphs", "tf_random", "tf_runtime", "tf_shuffles"]
