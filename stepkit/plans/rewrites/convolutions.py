"""Faster ways to convolutions and their gradients on a CPU."""

import math

import tensorflow as tf

from stepkit.compat.in_tensorflow import tf_onednn, tf_rewriting
from stepkit.plans.rewrites import matrices

_LEAST_CHANNELS = 8  # One vector of AVX2.
_SMALL_MAP = 16  # Positions.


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
    return tf.reshape(matrices.product_of(patches, maps, transpose_a=True), kernel.shape)


def _suits(op: tf.Operation, images: tf.Tensor, kernel: tf.Tensor, maps: tf.Tensor) -> bool:
    """A large convolution of the plain kind: no groups, dilation or padding of its own."""
    if not all(each.shape.rank == 4 for each in (images, kernel, maps)):
        return False
    is_plain = op.get_attr("data_format") == b"NHWC" and op.get_attr("padding") != b"EXPLICIT"
    if not (is_plain and set(op.get_attr("dilations")) == {1} and kernel.shape.is_fully_defined()):
        return False
    return (
        images.shape[3] == kernel.shape[2]
        and matrices.size_of(maps) * math.prod(kernel.shape[:3]) >= matrices.LEAST_PRODUCTS
    )


THROUGH_ONEDNN: dict[str, tf_rewriting.Rule] = {
    "Conv2D": _convolution,
    "Conv2DBackpropInput": _gradient_of_images,
    "Conv2DBackpropFilter": _gradient_of_kernel,
}
