"""One pass back through a discriminator, for both of a GAN's losses.

Where a network gives one score an example and judges each example alone, the gradients of two losses differ at every
layer by one factor an example: the gradient at the score. So the score's own gradient is taken back once, and scaled
for each loss where it is needed. The sharing ends at the first op that mixes examples, such as BatchNorm.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from stepkit.compat.in_tensorflow import tf_graphs, tf_rewriting
from stepkit.compat.versions import trying_speed_up

# Ops that are linear in each row of one input, with the place of that input.
_ACTIVATIONS = dict.fromkeys(["ReluGrad", "LeakyReluGrad", "Relu6Grad", "EluGrad", "SeluGrad", "SoftplusGrad"], 0)
_ACTIVATIONS |= {"TanhGrad": 1, "SigmoidGrad": 1, "MaxPoolGrad": 2}
_PRODUCTS = {"MatMul": 0, "Conv2DBackpropInput": 2}
_LINEAR = (
    _ACTIVATIONS | _PRODUCTS | {"Identity": 0, "Reshape": 0, "Mul": 0, "RealDiv": 0, "SelectV2": 1, "AvgPoolGrad": 1}
)
_DTYPES = (tf.float32, tf.float64, tf.bfloat16)  # In float16, a gradient would vanish without its loss scale.
_LEAST_SAVING = 128  # Multiplications for each value that has to be scaled.


class _Pair(NamedTuple):
    """The same thing in the two passes."""

    first: tf.Operation
    second: tf.Operation


def share_backward_passes(graph: tf.Graph) -> None:
    """Call it once the gradients are in use."""
    with trying_speed_up("one backward pass for two losses"):
        _share_all(graph)


def _share_all(graph: tf.Graph) -> None:
    scoring: dict[object, tf.Operation] = {}  # By the weights that they multiply with.
    for op in graph.get_operations():
        if op.type == "MatMul" and _leaves_a_score(op):
            if (first := scoring.pop(op.inputs[1].ref(), None)) is None:
                scoring[op.inputs[1].ref()] = op
            elif _is_worth_sharing(chain := _chain_from(_Pair(first, op))):
                _share(chain)


def _leaves_a_score(op: tf.Operation) -> bool:
    gradient = op.inputs[0]
    is_backward = op.get_attr("transpose_b") and not op.get_attr("transpose_a")
    return bool(is_backward and gradient.dtype in _DTYPES and gradient.shape.rank == 2 and gradient.shape[1] == 1)


def _chain_from(pair: _Pair | None) -> list[_Pair]:
    chain = []
    while pair is not None:
        chain.append(pair)
        firsts, seconds = (_linear_users(each.outputs[0]) for each in pair)
        pair = next((_Pair(one, other) for one in firsts for other in seconds if _are_twins(one, other)), None)
    return chain


def _linear_users(gradient: tf.Tensor) -> list[tf.Operation]:
    return [op for op, place in tf_rewriting.uses_of(gradient) if _LINEAR.get(op.type) == place and _keeps_rows(op)]


def _keeps_rows(op: tf.Operation) -> bool:
    before, after = op.inputs[_LINEAR[op.type]].shape, op.outputs[0].shape
    if not (before.rank and after.rank):
        return False
    if op.type == "Reshape":
        return before[1:].is_fully_defined() and before[1:].num_elements() == after[1:].num_elements()
    if op.type == "SelectV2" and not np.all(tf.get_static_value(op.inputs[2]) == 0):
        return False
    return (
        before.rank == after.rank and before[0] == after[0] and not (op.type == "MatMul" and op.get_attr("transpose_a"))
    )


def _are_twins(one: tf.Operation, other: tf.Operation) -> bool:
    """Whether they differ in nothing but their gradients."""
    if one.type != other.type or one.node_def.attr != other.node_def.attr:
        return False
    pairs = enumerate(zip(one.inputs, other.inputs, strict=True))
    return all(_are_equal(*tensors) for place, tensors in pairs if place != _LINEAR[one.type])


def _are_equal(one: tf.Tensor, other: tf.Tensor) -> bool:
    """Each pass makes its own constants, and asks for shapes itself."""
    if one is other:
        return True
    first, second = one.op, other.op
    if (
        first.type != second.type
        or first.type not in ("Const", "Shape", "ShapeN")
        or one.value_index != other.value_index
    ):
        return False
    return first.node_def.attr == second.node_def.attr and all(map(_are_equal, first.inputs, second.inputs))


def _is_worth_sharing(chain: list[_Pair]) -> bool:
    """An activation in common also proves that both passes have the same rows."""
    inner = [pair.first for pair in chain[1:] if all(op.outputs[0].consumers() for op in pair)]
    has_product = any(op.type in _PRODUCTS and _products_a_value(op) >= _LEAST_SAVING for op in inner)
    return has_product and any(op.type in _ACTIVATIONS for op in inner)


def _products_a_value(op: tf.Operation) -> int:
    weights = op.inputs[1].shape.num_elements() or 0
    return weights // (op.outputs[0].shape[-1] or weights or 1)


def _share(chain: list[_Pair]) -> None:
    factors = [op.inputs[0] for op in chain[0]]
    replaced = {op for pair in chain for op in pair}
    with tf.device(chain[0].first.device):
        unit = tf.ones_like(factors[0])
        for pair in chain:
            inputs = list(pair.first.inputs)
            inputs[_LINEAR[pair.first.type]] = unit
            (unit,) = tf_rewriting.copy_of(pair.first, inputs).outputs
            for op, factor in zip(pair, factors, strict=True):
                if uses := [use for use in tf_rewriting.uses_of(op.outputs[0]) if use[0] not in replaced]:
                    scaled = unit * tf.reshape(factor, [-1] + [1] * (unit.shape.rank - 1))
                    for user, place in uses:
                        tf_graphs.replace_input(user, place, scaled)
