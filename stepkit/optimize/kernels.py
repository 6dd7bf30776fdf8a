"""Adam and SGD as one kernel each, on Keras's own variables. Keras spells them out in many ops."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import keras
import tensorflow as tf

from stepkit.compat import keras_internals, tf_graphs
from stepkit.compat.functions import shadowed
from stepkit.compat.nested_optimizers import updating_optimizers

_DTYPES = (tf.float32, tf.float64)  # A GPU has no such kernel for bfloat16.

Use = Literal["always", "on dense gradients", "never"]

_use: ContextVar[Use] = ContextVar("kernels", default="always")  # `minimize` is the user's call, with no options.


@contextmanager
def using_kernels(use: Use) -> Iterator[None]:
    """Keras's Adam squares each repeated row of a sparse gradient apart, and the kernel their sum."""
    token = _use.set(use)
    try:
        yield
    finally:
        _use.reset(token)


@contextmanager
def updating_with_kernels(outer: keras.Optimizer) -> Iterator[None]:
    """Around one `apply`. Clipping, weight decay, averages and constraints stay Keras's."""
    with ExitStack() as stack:
        for each in updating_optimizers(outer) if _use.get() != "never" else ():
            if rule := _adam if _is_plain_adam(each) else _sgd if _is_exactly(each, keras.optimizers.SGD) else None:
                stack.enter_context(shadowed(each, {"update_step": rule(each, each.update_step)}))
        yield


def let_leaky_relus_fuse(graph: tf.Graph) -> None:
    """Their gradients read the sign from the output instead of the input, which a fused kernel does not keep.

    With oneDNN, TensorFlow otherwise prints an error and gives up on every fusion in the graph.
    """
    for op in graph.get_operations():
        if op.type == "LeakyReluGrad" and op.get_attr("alpha") >= 0:
            forward = [each for each in op.inputs[1].consumers() if each.type == "LeakyRelu"]
            if len(forward) == 1:
                tf_graphs.replace_input(op, 1, forward[0].outputs[0])


def _is_plain_adam(optimizer: keras.Optimizer) -> bool:
    return _is_exactly(optimizer, keras.optimizers.Adam, keras.optimizers.AdamW) and not optimizer.amsgrad


def _is_exactly(optimizer: keras.Optimizer, *classes: type) -> bool:
    """A subclass, or a method that the user has replaced, may compute something else."""
    return type(optimizer) in classes and "update_step" not in vars(optimizer)


def _adam(optimizer: Any, keras_step: Callable[..., None]) -> Callable[..., None]:
    shared: dict[tuple[str, tf.DType], dict[str, tf.Tensor]] = {}
    takes_sparse = _use.get() == "always"

    def numbers(rate: Any, dtype: tf.DType) -> dict[str, tf.Tensor]:
        given = {"lr": rate, "beta1": optimizer.beta_1, "beta2": optimizer.beta_2, "epsilon": optimizer.epsilon}
        cast = {name: keras.ops.cast(value, dtype.name) for name, value in given.items()}
        count = tf.cast(optimizer.iterations + 1, dtype)
        return {**cast, "beta1_power": cast["beta1"] ** count, "beta2_power": cast["beta2"] ** count}

    def update_step(gradient: Any, variable: tf.Variable, rate: Any) -> None:
        if variable.dtype not in _DTYPES or (isinstance(gradient, tf.IndexedSlices) and not takes_sparse):
            return keras_step(gradient, variable, rate)
        if (place := (variable.device, variable.dtype)) not in shared:
            shared[place] = numbers(rate, variable.dtype)
        m, v = keras_internals.slots_of(optimizer, variable)
        dense = tf.cast(tf.convert_to_tensor(gradient), variable.dtype)  # Keras too decays every row.
        tf.raw_ops.ResourceApplyAdam(var=variable.handle, m=m.handle, v=v.handle, grad=dense, **shared[place])
        return None

    return update_step


def _sgd(optimizer: Any, keras_step: Callable[..., None]) -> Callable[..., None]:
    def update_step(gradient: Any, variable: tf.Variable, rate: Any) -> None:
        if variable.dtype not in _DTYPES or isinstance(gradient, tf.IndexedSlices):
            return keras_step(gradient, variable, rate)
        rate, gradient = (keras.ops.cast(each, variable.dtype.name) for each in (rate, gradient))
        if optimizer.momentum == 0:
            tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=rate, delta=gradient)
            return None
        (velocity,) = keras_internals.slots_of(optimizer, variable)
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=variable.handle,
            accum=velocity.handle,
            lr=rate,
            grad=gradient,
            momentum=keras.ops.cast(optimizer.momentum, variable.dtype.name),
            use_nesterov=optimizer.nesterov,
        )
        return None

    return update_step
