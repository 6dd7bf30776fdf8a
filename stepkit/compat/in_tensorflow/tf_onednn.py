"""oneDNN's kernels, which TensorFlow ships for every x86 processor but uses only on some of Intel's."""

import functools
import os

import tensorflow as tf

_KERNELS = {
    "Conv2D": "_MklNativeConv2D",
    "Conv2DBackpropInput": "_MklNativeConv2DBackpropInput",
    "Conv2DBackpropFilter": "_MklNativeConv2DBackpropFilter",
    "MatMul": "_MklMatMul",
    "BatchMatMulV2": "_MklBatchMatMulV2",
}


@functools.cache
def lies_idle() -> bool:
    """Whether it is there, TensorFlow has left it off, and the user has not asked for that."""
    from tensorflow.python.framework import kernels
    from tensorflow.python.util import _pywrap_util_port

    if "TF_ENABLE_ONEDNN_OPTS" in os.environ or _pywrap_util_port.IsMklEnabled():
        return False
    return all(kernels.get_registered_kernels_for_op(name).kernel for name in _KERNELS.values())


def through_onednn(op: tf.Operation) -> tf.Tensor:
    """The same product, from a new op."""
    attrs = {name: value for name, value in op.node_def.attr.items() if not name.startswith(("grad_", "_"))}
    attrs["_kernel"] = tf.compat.v1.AttrValue(s=b"MklNameChangeOp")
    twin = op.graph._create_op_internal(_KERNELS[op.type], list(op.inputs), [tf.float32], None, f"{op.name}_dnn", attrs)
    return twin.outputs[0]
