"""The fastest kernel for each large product, on a processor where TensorFlow does not use oneDNN by itself.

The limits are from timing each op on an AMD EPYC with AVX2. They depend on shapes alone, so the bits repeat.
"""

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
    with trying_speed_up("oneDNN's kernels"):
        if tf_onednn.lies_idle():
            return tf_rewriting.rewritten(function, _faster)
    return function


def _faster(op: tf.Operation) -> tf.Tensor | None:
    rule = _RULES.get(op.type)
    if rule is None or op.outputs[0].dtype != tf.float32 or not op.outputs[0].consumers():
        return None
    return rule(op) if all(each.shape.rank for each in (*op.inputs, *op.outputs)) else None


def _matrix_product(op: tf.Operation) -> tf.Tensor | None:
    """The sizes of two matrices and of their product multiply to the square of the work."""
    is_large = math.prod(map(_size, (*op.inputs, *op.outputs))) >= _LEAST_PRODUCTS**2
    return tf_onednn.through_onednn(op) if is_large and len(op.inputs) == 2 else None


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
    height, width, depth, filters = kernel.shape
    how = op.get_attr("strides"), [1, 1, 1, 1], op.get_attr("padding").decode()
    patches = tf.reshape(tf.image.extract_patches(images, [1, height, width, 1], *how), [-1, height * width * depth])
    product = tf.matmul(patches, tf.reshape(maps, [-1, filters]), transpose_a=True)
    return tf.reshape(tf_onednn.through_onednn(product.op), kernel.shape)


def _suits(op: tf.Operation, images: tf.Tensor, kernel: tf.Tensor, maps: tf.Tensor) -> bool:
    """A large convolution of the plain kind: no groups, dilation or padding of its own."""
    is_plain = op.get_attr("data_format") == b"NHWC" and op.get_attr("padding") != b"EXPLICIT"
    if not (is_plain and set(op.get_attr("dilations")) == {1} and kernel.shape.is_fully_defined()):
        return False
    return images.shape[3] == kernel.shape[2] and _size(maps) * math.prod(kernel.shape[:3]) >= _LEAST_PRODUCTS


def _size(tensor: tf.Tensor) -> int:
    return math.prod(_USUAL_SIZE if size is None else size for size in tensor.shape)


_RULES = {
    "MatMul": _matrix_product,
    "BatchMatMulV2": _matrix_product,
    "Einsum": _matrix_product,
    "Conv2D": _convolution,
    "Conv2DBackpropInput": _gradient_of_images,
    "Conv2DBackpropFilter": _gradient_of_kernel,
}
