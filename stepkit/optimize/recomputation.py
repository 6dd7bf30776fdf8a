"""Makes `keras.remat` and `tf.recompute_grad` repeat their forward pass, and no more.

Left alone, the second pass draws another dropout mask, and moves statistics and metrics a second time.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from stepkit.compat import patches
from stepkit.compat.functions import unconverted

_READING_OPS = ("ReadVariableOp", "ResourceGather")


def recomputing_alike(state: Callable[[], list[tf.Variable]]) -> AbstractContextManager[None]:
    """Holds in this thread, so enter it in each replica. `state` gives what a forward pass may change."""
    return patches.wrapping_recomputed(functools.partial(_rewinding, state))


def _rewinding(state: Callable[[], list[tf.Variable]], function: Callable[..., Any]) -> Callable[..., Any]:
    @unconverted
    def forward(*args: Any, **kwargs: Any) -> Any:
        before = [(variable, _read(variable)) for variable in state()]
        writes = [_write_count(value) for _, value in before]
        result, gradient = function(*args, **kwargs)
        if not tf.executing_eagerly():
            before = [pair for pair, count in zip(before, writes, strict=True) if _write_count(pair[1]) > count]

        def backward(*upstream: Any, variables: Any = None) -> Any:
            after = [(variable, _read(variable)) for variable, _ in before]
            _assign(before)
            gradients = gradient(*upstream, variables=variables)
            _assign(after)
            return gradients

        return result, backward

    return forward


def _read(variable: tf.Variable) -> tf.Tensor:
    """By its handle, which is that of this replica's copy, with no aggregation."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def _assign(values: list[tuple[tf.Variable, tf.Tensor]]) -> None:
    for variable, value in values:
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def _write_count(value: tf.Tensor) -> int:
    """Of the ops so far that may write to the variable from which `value` was read."""
    if tf.executing_eagerly():
        return 0
    return sum(op.type not in _READING_OPS for op in value.op.inputs[0].consumers())
