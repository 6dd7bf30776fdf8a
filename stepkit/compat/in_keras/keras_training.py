"""Private names behind Keras's `compile` and `fit`: its metrics, the scale of its losses, and its data adapters."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf
from keras.src.losses import loss
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import array_slicing, data_adapter_utils

from stepkit.base.process.borrowing import patched
from stepkit.compat.versions import minor_version

_this_thread = threading.local()
_keras_scale, _keras_unscale = loss.scale_loss_for_distribution, loss.unscale_loss_for_distribution
_keras_update_mean = keras.metrics.Mean.update_state

class_weight_to_sample_weights = data_adapter_utils.class_weight_to_sample_weights
data_adapter = data_adapters.get_data_adapter
train_validation_split = array_slicing.train_validation_split


def compiled_metrics(model: keras.Model) -> dict[str, keras.Metric]:
    """Those that `compile` has made. No attribute of the user's leads to them."""
    of_outputs = enumerate(model._compile_loss.metrics if model._compile_loss is not None else ())
    named = {
        "loss": model._loss_tracker,
        "metrics": model._compile_metrics,
        **{f"output_{i}": m for i, m in of_outputs},
    }
    return {name: metric for name, metric in named.items() if metric is not None}


def _scale(value: Any) -> Any:
    share = getattr(_this_thread, "share", None)
    return _keras_scale(value) if share is None else tf.math.multiply_no_nan(value, tf.cast(share, value.dtype))


def _unscale(value: Any) -> Any:
    share = getattr(_this_thread, "share", None)
    return _keras_unscale(value) if share is None else tf.math.divide_no_nan(value, tf.cast(share, value.dtype))


@contextmanager
def scaling_losses_by(share: tf.Tensor) -> Iterator[None]:
    """In this thread Keras's losses count by that share of the batch, not by one over the number of replicas."""
    with patched(loss, "scale_loss_for_distribution", _scale), patched(loss, "unscale_loss_for_distribution", _unscale):
        _this_thread.share = share
        try:
            yield
        finally:
            _this_thread.share = None


def _update_mean(metric: keras.Metric, values: Any, sample_weight: Any = None) -> Any:
    losses, weight = getattr(_this_thread, "outputs", None) or (None, None)
    is_of_an_output = losses is not None and any(metric is each for each in losses.metrics)
    return _keras_update_mean(metric, values, weight if is_of_an_output else sample_weight)


@contextmanager
def weighing_output_losses(model: keras.Model, weight: Any) -> Iterator[None]:
    """In this thread each output's logged loss counts by `weight`. Keras takes the rows, or 1 if a trace lacks them."""
    with patched(keras.metrics.Mean, "update_state", _update_mean):
        _this_thread.outputs = (model._compile_loss, weight)
        try:
            yield
        finally:
            _this_thread.outputs = None


def dense_arrays_in(adapter: Any) -> tuple[Any, int] | None:
    """What `fit` would slice, cast and weighted as it does, and the batch size. None unless it can be indexed."""
    if not isinstance(adapter, data_adapters.ArrayDataAdapter):
        return None
    if any(isinstance(each, tf.SparseTensor) or hasattr(each, "nnz") for each in keras.tree.flatten(adapter._inputs)):
        return None
    arrays = array_slicing.convert_to_sliceable(adapter._inputs, target_backend="tensorflow")
    return keras.tree.lists_to_tuples(arrays), adapter._batch_size


def index_at_batch_end(first: int, stride: int) -> int:
    """What `fit` tells callbacks after a call of `stride` steps."""
    return first + stride - 1 if minor_version(keras) >= (3, 11) else first


def traces_first_batch_exactly(model: keras.Model) -> bool:
    """Otherwise `fit` traces for any number of rows."""
    return minor_version(keras) >= (3, 16) and model.steps_per_execution == 1


def restored_epoch(model: Any) -> int | None:
    """Where `BackupAndRestore` has told `fit` to go on."""
    return getattr(model, "_initial_epoch", None)


def is_profiling(callback: keras.callbacks.TensorBoard) -> bool:
    return bool(callback._should_trace)


def is_of_keras_2(value: Any) -> bool:
    old = ("tf_keras.", "tensorflow.python.keras.")
    return hasattr(value, "fit") and any(each.__module__.startswith(old) for each in type(value).__mro__)
