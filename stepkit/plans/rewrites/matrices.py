"""Faster ways to products of matrices on a CPU."""

import math
import re

import tensorflow as tf

from stepkit.compat.in_tensorflow import tf_onednn, tf_rewriting

LEAST_PRODUCTS = 2**21  # Below it, oneDNN's set-up costs more than it saves.
_LEAST_PLAIN = 2**25  # With nothing transposed, the usual kernel is as fast, and takes in the bias and the activation.
_USUAL_SIZE = 32  # Of an axis that is left open.


def _matrix_product(op: tf.Operation) -> tf.Tensor | None:
    return tf_onednn.through_onednn(op) if _is_large(op) and tf_onednn.lies_idle() else None


def _is_large(op: tf.Operation) -> bool:
    """The sizes of two matrices and of their product multiply to the square of the work."""
    is_plain = op.type == "MatMul" and not (op.get_attr("transpose_a") or op.get_attr("transpose_b"))
    return math.prod(map(size_of, (*op.inputs, *op.outputs))) >= (_LEAST_PLAIN if is_plain else LEAST_PRODUCTS) ** 2


def _stack_times_matrix(op: tf.Operation) -> tf.Tensor | None:
    """As Keras's attention projects its inputs."""
    stack, matrix = op.inputs
    if matrix.shape.rank != 2 or not matrix.shape.is_fully_defined() or op.get_attr("adj_x"):
        return _matrix_product(op)
    product = product_of(stack, matrix, transpose_b=op.get_attr("adj_y"))
    return tf.reshape(product, tf.concat([tf.shape(stack)[:-1], product.shape[1:]], 0))


def _sum_over_a_stack(op: tf.Operation) -> tf.Tensor | None:
    """The gradient of that matrix, which TensorFlow works out for each example and then adds up."""
    total = op.inputs[0].op
    product = total.inputs[0].op if total.type == "Sum" else total
    is_such = total.type == "Sum" and product.type.endswith("BatchMatMulV2") and op.outputs[0].shape.rank == 2
    if not is_such or total.inputs[1].op.type != "BroadcastGradientArgs" or _scope_of(op) != _scope_of(product):
        return None
    first, second = product.inputs
    if not (first.shape.rank and second.shape.rank and product.get_attr("adj_x")) or product.get_attr("adj_y"):
        return None
    return product_of(first, second, transpose_a=True)


def _scope_of(op: tf.Operation) -> str:
    return op.name.rpartition("/")[0]


def product_of(first: tf.Tensor, second: tf.Tensor, **transposes: bool) -> tf.Tensor:
    """Of two tensors, each taken as one matrix with the same last axis."""
    matrices = [tf.reshape(each, [-1, each.shape[-1] or tf.shape(each)[-1]]) for each in (first, second)]
    product = tf.matmul(*matrices, **transposes)
    return product if (faster := _matrix_product(product.op)) is None else faster


def _einsum(op: tf.Operation) -> tf.Tensor | None:
    """As in attention. Spelled out, its transposes and its stack of products take a third less time."""
    *operands, result = re.split(",|->", op.get_attr("equation").decode())
    if len(operands) != 2 or not _is_large(op):
        return None
    first, second = operands
    stack = "".join(each for each in result if each in first and each in second)
    rows, columns, inner = (
        "".join(each for each in own if each not in other)
        for own, other in ((first, second), (second, first), (first, result))
    )
    wanted = stack + rows + inner, stack + columns + inner, stack + rows + columns
    is_a_stack = stack and len(rows) == len(columns) == len(inner) == 1 and len(set(first + second)) == len(stack) + 3
    if not is_a_stack or list(map(sorted, wanted)) != list(map(sorted, (first, second, result))):
        return None
    # Each keeps the order of its last two axes, which makes its transpose cheap or needless.
    flips = first.index(inner) < first.index(rows), second.index(inner) > second.index(columns)
    orders = (
        stack + (inner + rows if flips[0] else rows + inner),
        stack + (columns + inner if flips[1] else inner + columns),
    )
    x, y = map(_arranged, op.inputs, operands, orders)
    product = tf.raw_ops.BatchMatMulV2(x=x, y=y, adj_x=flips[0], adj_y=flips[1])
    return _arranged(tf_onednn.through_onednn(product.op), wanted[2], result)


def _arranged(tensor: tf.Tensor, axes: str, wanted: str) -> tf.Tensor:
    return tensor if axes == wanted else tf.transpose(tensor, list(map(axes.index, wanted)))


def size_of(tensor: tf.Tensor) -> int:
    return math.prod(_USUAL_SIZE if size is None else size for size in tensor.shape)


FOLDS: dict[str, tf_rewriting.Rule] = {"BatchMatMulV2": _stack_times_matrix, "Reshape": _sum_over_a_stack}
THROUGH_ONEDNN: dict[str, tf_rewriting.Rule] = {"MatMul": _matrix_product, "Einsum": _einsum}
