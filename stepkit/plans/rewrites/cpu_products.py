"""The fastest way to each large product on a CPU: one product for a stack of them, and oneDNN where it lies idle.

The limits in `matrices` and `convolutions` are from timing each op on an AMD EPYC with AVX2. They depend on
shapes alone, so the bits repeat.
"""

import functools
from typing import Any

import tensorflow as tf

from stepkit.compat.in_tensorflow import tf_onednn, tf_rewriting
from stepkit.compat.in_tensorflow.tf_order import in_traced_order
from stepkit.compat.versions import trying_speed_up
from stepkit.plans.rewrites import convolutions, matrices


def with_fast_products(function: Any) -> Any:
    with trying_speed_up("the fastest kernels for products"):
        rules = matrices.FOLDS | (
            matrices.THROUGH_ONEDNN | convolutions.THROUGH_ONEDNN if tf_onednn.lies_idle() else {}
        )
        return in_traced_order(function, functools.partial(tf_rewriting.apply_rule, functools.partial(_faster, rules)))
    return in_traced_order(function)


def _faster(rules: dict[str, tf_rewriting.Rule], op: tf.Operation) -> tf.Tensor | None:
    rule = rules.get(op.type)
    if rule is None or op.outputs[0].dtype != tf.float32 or not op.outputs[0].consumers():
        return None
    tensors = op.outputs if op.type == "Reshape" else (*op.inputs, *op.outputs)
    return rule(op) if all(each.shape.rank is not None for each in tensors) else None
