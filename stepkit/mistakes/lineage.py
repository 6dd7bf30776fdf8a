"""Where each tensor of a step comes from, as far as that tells a slip in its shape from an intention."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from stepkit.mistakes.notes import Notes

Dims = tuple[int | None, ...]

_MOST_AXES = 5  # A shorter list of whole numbers may be a shape.
_SIZES = {"Shape", "ShapeN", "Size", "Range", "LinSpace"}
_REDUCTIONS = {"Sum", "Mean", "Max", "Min", "Prod", "Any", "All", "ArgMax", "ArgMin", "EuclideanNorm"}
_RESHAPES = {"ExpandDims", "Reshape", "StridedSlice"}


class Origin(NamedTuple):
    examples: object | None = None  # The same for tensors that hold one quantity of the examples, in any shape.
    is_learned: bool = False  # A weight, or worked out from weights alone.
    is_turned: bool = False  # A vector that the code has made a column of, as by x[:, None].


class Lineage:
    def __init__(self) -> None:
        self._origins: Notes[Origin] = Notes()

    def of(self, tensor: Any) -> Origin:
        """What comes from outside, such as the batch or the argument of an inner graph, may hold examples."""
        if (origin := self._origins.get(tensor)) is None:
            is_argument = tf.is_symbolic_tensor(tensor) and tensor.op.type == "Placeholder"
            if is_argument and (outer := _captured_as(tensor)) is not None:
                origin = self.of(outer)
            else:
                origin = Origin(object() if is_argument or _looks_like_labels(tensor) else None)
            self._origins.put(tensor, origin)
        return origin

    def note_batch(self, batch: Any) -> None:
        for leaf in filter(tf.is_tensor, tf.nest.flatten(batch, expand_composites=True)):
            self._origins.put(leaf, Origin(object()))

    def note(self, op_type: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if inputs:  # A constant is looked at only once it is used.
            for output in outputs:
                self._origins.put(output, self._derived(op_type, inputs, dims(output)))

    def _derived(self, op_type: str, inputs: Sequence[Any], shape: Dims | None) -> Origin:
        if op_type == "ReadVariableOp":
            return Origin(is_learned=True)
        if op_type in _SIZES or (op_type in _REDUCTIONS and _takes_first_axis(inputs[1])):
            return Origin()
        origins = [(each, self.of(each)) for each in (inputs[:1] if op_type in _RESHAPES else inputs)]
        varying = [(each, origin) for each, origin in origins if origin.examples is not None and dims(each) != ()]
        is_learned = any(origin.is_learned for _, origin in origins)
        if not varying and not _makes_examples(op_type):
            return Origin(is_learned=is_learned)
        is_one = len({origin.examples for _, origin in varying}) == 1
        if not (is_one and not is_learned and _is_vector(shape) and _is_vector(dims(varying[0][0]))):
            return Origin(object())
        source, origin = varying[0]
        is_turned = is_column(shape) and (origin.is_turned or is_row(dims(source)))
        return Origin(origin.examples, is_turned=is_turned)


def dims(tensor: Any) -> Dims | None:
    shape = tensor.shape
    return None if shape.rank is None else tuple(shape)


def is_row(shape: Dims | None) -> bool:
    return shape is not None and len(shape) == 1


def is_column(shape: Dims | None) -> bool:
    return shape is not None and shape[1:] == (1,)


def _captured_as(placeholder: Any) -> Any:
    """A graph takes a long constant as an argument, and so too what it uses of the graph around it."""
    return next((outer for outer, inner in getattr(placeholder.graph, "captures", ()) if inner is placeholder), None)


def _is_vector(shape: Dims | None) -> bool:
    return is_row(shape) or is_column(shape)


def _makes_examples(op_type: str) -> bool:
    """Noise, a GAN's labels, or a batch that the step fetches."""
    return op_type in ("Fill", "IteratorGetNext") or "Random" in op_type


def _looks_like_labels(constant: Any) -> bool:
    """As those from tf.ones and tf.zeros do, and a table of frequencies or centres does not."""
    is_long = is_row(dims(constant)) and (constant.shape[0] or 0) > (2 if constant.dtype.is_floating else _MOST_AXES)
    value = tf.get_static_value(constant) if is_long else None
    return value is not None and len(np.unique(value)) <= 2


def _takes_first_axis(axes: Any) -> bool:
    value = tf.get_static_value(axes)
    return value is not None and 0 in value.flat
