"""The fastest way to each large product on a CPU: one product for a stack of them, and oneDNN where it lies idle.

The limits are from timing each op on an AMD EPYC with AVX2. They depend on shapes alone, so the bits repeat.
"""

import functools
import math
from typing import Any

import tensorflow as tf

from stepkit.compat.in_tensorflow import tf_onednn, tf_rewriting
from stepkit.compat.versions import trying_speed_up

_LEAST_PRODUCTS = 2**21  # Below it, oneDNN's set-up costs more than it saves.
_LEAST_CHANNELS = 8  # One vector of AVX2.
_SMALL_MAP = 16  # Positions.
_USUAL_SIZE = 32  # Of an axis that is left open.


def with_fast_products(function: Any) -> Any:
    with trying_speed_up("the fastest kernels for products"):
        rules = _FOLDS | (_ONEDNN if tf_onednn.lies_idle() else {})
        return tf_rewriting.rewritten(function, functools.partial(_faster, rules))
    return function


def _faster(rules: dict[str, tf_rewriting.Rule], op: tf.Operation) -> tf.Tensor | None:
    rule = rules.get(op.type)
    if rule is None or op.outputs[0].dtype != tf.float32 or not op.outputs[0].consumers():
        return None
    tensors = op.outputs if op.type == "Reshape" else (*op.inputs, *op.outputs)
    return rule(op) if all(each.shape.rank is not None for each in tensors) else None


def _matrix_product(op: tf.Operation) -> tf.Tensor | None:
    """The sizes of two matrices and of their product multiply to the square of the work."""
    is_large = math.prod(map(_size, (*op.inputs, *op.outputs))) >= _LEAST_PRODUCTS**2
    return tf_onednn.through_onednn(op) if is_large and len(op.inputs) == 2 and tf_onednn.lies_idle() else None


def _stack_times_matrix(op: tf.Operation) -> tf.Tensor | None:
    """As Keras's attention projects its inputs."""
    stack, matrix = op.inputs
    if matrix.shape.rank != 2 or not matrix.shape.is_fully_defined() or op.get_attr("adj_x"):
        return _matrix_product(op)
    product = _product(stack, matrix, transpose_b=op.get_attr("adj_y"))
    return tf.reshape(product, tf.concat([tf.shape(stack)[:-1], product.shape[1:]], 0))


def _sum_over_a_stack(op: tf.Operation) -> tf.Tensor | None:
    """The gradient of that matrix, which TensorFlow works out for each example and then adds up."""
    total = op.inputs[0].op
    product = total.inputs[0].op if total.type == "Sum" else total
    is_such = (total.type, product.type) == ("Sum", "BatchMatMulV2") and op.outputs[0].shape.rank == 2
    if not is_such or total.inputs[1].op.type != "BroadcastGradientArgs" or _scope_of(op) != _scope_of(product):
        return None
    first, second = product.inputs
    if not (first.shape.rank and second.shape.rank and product.get_attr("adj_x")) or product.get_attr("adj_y"):
        return None
    return _product(first, second, transpose_a=True)


def _scope_of(op: tf.Operation) -> str:
    return op.name.rpartition("/")[0]


def _product(first: tf.Tensor, second: tf.Tensor, **transposes: bool) -> tf.Tensor:
    """Of two tensors, each taken as one matrix with the same last axis."""
    matrices = [tf.reshape(each, [-1, each.shape[-1] or tf.shape(each)[-1]]) for each in (first, second)]
    product = tf.matmul(*matrices, **transposes)
    return product if (faster := _matrix_product(product.op)) is None else faster


def _convolution(op: tf.Operation) -> tf.Tensor | None:
    images, kernel = op.inputs
    return tf_onednn.through_onednn(op) if _suits(op, images, kernel, op.outputs[0]) else None


def _gradient_of_images(op: tf.Operation) -> tf.Tensor | None:
    (_, kernel, maps), (images,) = op.inputs, op.outputs
    is_faster = _suits(op, images, kernel, maps) and kernel.shape[2] >= _LEAST_CHANNELS
    return tf_onednn.through_onednn(op) if is_faster else None


def _gradient_of_kernel(op: tf.Operation) -> tf.Tensor | None:
    """oneDNN's runs along the rows of a map, so for a small map one product of matrices is faster."""
    (images, _, maps), (kernel,) = op.inputs, op.outputs
    if not _suits(op, images, kernel, maps):
        return None
    if (maps.shape[1:3].num_elements() or math.inf) > _SMALL_MAP:
        return tf_onednn.through_onednn(op)
    how = op.get_attr("strides"), [1, 1, 1, 1], op.get_attr("padding").decode()
    patches = tf.image.extract_patches(images, [1, *kernel.shape[:2], 1], *how)
    return tf.reshape(_product(patches, maps, transpose_a=True), kernel.shape)


def _suits(op: tf.Operation, images: tf.Tensor, kernel: tf.Tensor, maps: tf.Tensor) -> bool:
    """A large convolution of the plain kind: no groups, dilation or padding of its own."""
    if not all(each.shape.rank == 4 for each in (images, kernel, maps)):
        return False
    is_plain = op.get_attr("data_format") == b"NHWC" and op.get_attr("padding") != b"EXPLICIT"
    if not (is_plain and set(op.get_attr("dilations")) == {1} and kernel.shape.is_fully_defined()):
        return False
    return images.shape[3] == kernel.shape[2] and _size(maps) * math.prod(kernel.shape[:3]) >= _LEAST_PRODUCTS


def _size(tensor: tf.Tensor) -> int:
    return math.prod(_USUAL_SIZE if size is None else size for size in tensor.shape)


_FOLDS: dict[str, tf_rewriting.Rule] = {"BatchMatMulV2": _stack_times_matrix, "Reshape": _sum_over_a_stack}
_ONEDNN: dict[str, tf_rewriting.Rule] = {
    "MatMul": _matrix_product,
    "Einsum": _matrix_product,
    "Conv2D": _convolution,
    "Conv2DBackpropInput": _gradient_of_images,
    "Conv2DBackpropFilter": _gradient_of_kernel,
}
