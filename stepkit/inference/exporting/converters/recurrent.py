"""Recurrent layers, whose loop over time can be written out step by step."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import keras

from stepkit.compat.functions import shadowed
from stepkit.compat.in_keras import keras_internals

_MOST_STEPS = 256  # Of all layers together. Each adds to the time that a conversion takes.


def recurrent_layers(model: keras.Layer) -> list[keras.layers.RNN]:
    return [each for each in keras_internals.sublayers(model) if isinstance(each, keras.layers.RNN)]


def worth_unrolling(model: keras.Layer) -> list[keras.layers.RNN]:
    """All of them, or none."""
    layers = recurrent_layers(model)
    return layers if sum(map(_length_of, layers)) <= _MOST_STEPS else []


@contextmanager
def unrolled(layers: Sequence[keras.layers.RNN]) -> Iterator[None]:
    with ExitStack() as stack:
        for each in layers:
            stack.enter_context(shadowed(each, {"unroll": True}))
        yield


def _length_of(layer: keras.layers.RNN) -> float:
    """Of the sequences that it was built for."""
    built = layer.get_build_config() or {}
    shape = built.get("input_shape") or built.get("shapes_dict", {}).get("sequences_shape")
    return shape[1] if shape and isinstance(shape[1], int) else float("inf")
