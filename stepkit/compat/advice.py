"""Errors of TensorFlow's whose own words do not lead to the fix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from stepkit.base.errors import RunFailed, StepkitError
from stepkit.base.frames import place_of_error
from stepkit.compat.versions import needing_private_names

_WAYS_OUT = {
    "MaxPool|SelectAndScatter": "set plan to graph, or downsample with a stride",
    "ResizeNearest": "resize with bilinear interpolation, or with tf.repeat",
    "CropAndResize": "crop by slicing, and resize with bilinear interpolation",
    "Bincount": "count with a sum over tf.one_hot",
}


class MadeAnew(StepkitError, ValueError):
    """Code that catches TensorFlow's own `ValueError` still does."""


@contextmanager
def explaining_tensorflow() -> Iterator[None]:
    try:
        with needing_private_names():
            yield
    except RuntimeError as error:
        if "`merge_call` called while defining a new graph" not in str(error):
            raise
        raise StepkitError(
            "On several devices an update cannot stand in a branch or a loop on a tensor, nor in a tf.function "
            "outside the step. Branch with self.every(k), or on a plain attribute that start_epoch sets. Under a "
            "LossScaleOptimizer, replace gradient_accumulation_steps with minimize's micro_batches."
        ) from error
    except ValueError as error:
        if not re.search(
            "only supports singleton tf.Variables|tried to create variables on non-first call", str(error)
        ):
            raise
        raise MadeAnew(made_anew(place_of_error(error))) from error
    except tf.errors.AlreadyExistsError as error:
        if not (lock := re.search(r"cache lockfile already exists \('(.*?)'\)", error.message)):
            raise
        raise StepkitError(
            f"The data's cache is locked, as it stays after a kill in the first pass. If no other process is "
            f"filling it, delete {lock[1]} and start again."
        ) from error
    except tf.errors.ResourceExhaustedError as error:
        if not (asked := re.search("OOM when .*?(?= by allocator|$)|[Oo]ut of memory.*", error.message, re.MULTILINE)):
            raise
        raise RunFailed(
            f"Out of memory ({asked[0]}). Pass micro_batches='auto' to minimize for the same update in pieces, "
            "set precision to mixed_bfloat16 or mixed_float16, or lower the batch size."
        ) from error
    except (tf.errors.OpError, LookupError) as error:
        message = getattr(error, "message", None) or str(error)
        if isinstance(error, tf.errors.UnimplementedError) and re.search("determinis", message, re.IGNORECASE):
            raise StepkitError(_without_deterministic_kernel(message)) from error
        if re.search("CudnnRNNBackprop|use_cudnn", message):
            raise StepkitError(
                "cuDNN runs an LSTM or a GRU only on sequences padded on the right, and gives no second derivative, "
                "as a gradient penalty needs. Build the layer with use_cudnn=False."
            ) from error
        raise


def made_anew(place: str) -> str:
    return (
        f"A model, layer or variable that is used{place or ' in the step'} is made anew for each batch, so it never "
        "learns. Make each model, layer, optimizer, metric and variable once, in __init__, and keep it in an "
        "attribute of the step. Then only call it here."
    )


def way_out(op: str) -> str:
    """For an op that has no deterministic GPU kernel."""
    return next((way for ops, way in _WAYS_OUT.items() if re.search(ops, op)), "replace that op")


def _without_deterministic_kernel(message: str) -> str:
    node = re.search(r"Detected at node (\S+)|\{\{node (\S+?)\}\}|\[Op:(\w+)\]", message)
    name = next(filter(None, node.groups())) if node else "an op"
    sentence = re.findall(r"[^\n}]*determinis[^\n]*", message, re.IGNORECASE)[-1].strip()
    fix = f"Leave deterministic off, or {way_out(name + sentence)}."
    return f"With deterministic set, {name} cannot run: {sentence} {fix}"
