"""A model as a converter sees it: for inference, in float32, with flat and named inputs and outputs."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from stepkit.compat.functions import helpers_inlined, shadowed
from stepkit.compat.in_keras import keras_internals
from stepkit.compat.portable_ops import using_portable_ops
from stepkit.inference.exporting.converters.signatures import Signature, distinct_names, in_full, key_in
from stepkit.inference.exporting.refusal import NotExportable
from stepkit.step.state.walk import is_users

_HALVES = ("float16", "bfloat16")


def endpoint_of(layer: keras.Layer, signature: Signature) -> keras.Model:
    class Endpoint(keras.Model):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(name="endpoint", dtype="float32", autocast=False)
            self.layer, self.built = layer, True

        def call(self, inputs: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
            with using_portable_ops():
                return outputs_of(layer, signature, inputs)

    return Endpoint()


def outputs_of(layer: keras.Layer, signature: Signature, inputs: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
    arguments, keywords = signature.arguments(inputs)
    with ExitStack() as stack:
        for each in (each for each in keras_internals.sublayers(layer) if is_users(each.__class__)):
            # A `tf.function` of the user's may hold a trace from training, with that one's precision and patches.
            stack.enter_context(helpers_inlined(each))
        # Keras's exporter for ONNX leaves `training` out, and layers that augment take that for True.
        returned = layer(*arguments, **keywords, training=False)
    found = [(key_in(path), each) for path, each in keras.tree.flatten_with_path(returned) if each is not None]
    if not found or any(isinstance(each, tf.RaggedTensor | tf.SparseTensor) for _, each in found):
        raise NotExportable("Its outputs are not dense tensors. Make them so, or use --format keras.")
    names = distinct_names("output", [key for key, _ in found], taken=[spec.name for spec in signature.inputs])
    tensors = (tf.convert_to_tensor(each) for _, each in found)
    return {name: tf.cast(each, in_full(each.dtype)) for name, each in zip(names, tensors, strict=True)}


@contextmanager
def in_portable_form(layer: keras.Layer) -> Iterator[None]:
    """Meanwhile it uses neither half precision nor cuDNN, which only training has a use for."""
    with ExitStack() as stack:
        for each in keras_internals.sublayers(layer):
            if each.compute_dtype in _HALVES and each.variable_dtype == "float32" and not each.quantization_mode:
                stack.callback(setattr, each, "dtype_policy", each.dtype_policy)
                each.dtype_policy = "float32"
            if isinstance(each, keras.Sequential) and any(x.dtype in _HALVES for x in getattr(each, "inputs", ())):
                stack.enter_context(
                    shadowed(each, {"call": functools.partial(_layer_by_layer, each), "autocast": False})
                )
            if hasattr(each, "use_cudnn"):
                stack.enter_context(shadowed(each, {"use_cudnn": False}))
        yield


def _layer_by_layer(model: keras.Sequential, inputs: Any, **_: Any) -> Any:
    """Past the `keras.Input` that it has made for itself, which would round to half precision."""
    return functools.reduce(lambda x, layer: layer(x), model.layers, inputs)
