"""Adam and SGD as one kernel each, on Keras's own variables. Keras spells them out in many ops."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import keras
import tensorflow as tf

from stepkit.compat.functions import shadowed
from stepkit.compat.in_keras import keras_internals
from stepkit.compat.in_keras.nested_optimizers import updating_optimizers
from stepkit.compat.in_tensorflow import tf_graphs
from stepkit.compat.versions import has_other_settings, trying_speed_up

_DTYPES = (tf.float32, tf.float64)  # A GPU has no such kernel for bfloat16.
# What the kernels take, and what Keras does around them.
_SETTINGS = {"learning_rate", "beta_1", "beta_2", "epsilon", "momentum", "nesterov", "name", "weight_decay"}
_SETTINGS |= {"clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor", "gradient_accumulation_steps"}
_SETTINGS |= {"use_ema", "ema_momentum", "ema_overwrite_frequency"}

Use = Literal["always", "on dense gradients", "never"]
Rule = Callable[[Any, tf.Variable, Any], bool]  # Takes a gradient, its variable and the rate; False if it declines.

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
            if rule := _rule_for(each):
                stack.enter_context(shadowed(each, {"update_step": _or_else(each.update_step, rule)}))
        yield


def let_leaky_relus_fuse(graph: tf.Graph) -> None:
    """Their gradients read the sign from the output instead of the input, which a fused kernel does not keep.

    With oneDNN, TensorFlow otherwise prints an error and gives up on every fusion in the graph.
    """
    for op in graph.get_operations():
        if op.type == "LeakyReluGrad" and op.get_attr("alpha") >= 0:
            forward = [each for each in op.inputs[1].consumers() if each.type == "LeakyRelu"]
            if len(forward) == 1:
                with trying_speed_up("fused LeakyReLUs"):
                    tf_graphs.replace_input(op, 1, forward[0].outputs[0])


def _rule_for(optimizer: keras.Optimizer) -> Rule | None:
    """A subclass, a method that the user has replaced, or a setting such as amsgrad may compute something else."""
    rules = {keras.optimizers.Adam: _adam, keras.optimizers.AdamW: _adam, keras.optimizers.SGD: _sgd}
    make = rules.get(type(optimizer))
    is_plain = "update_step" not in vars(optimizer)
    return make(optimizer) if make and is_plain and not has_other_settings(optimizer, _SETTINGS) else None


def _or_else(keras_step: Callable[..., None], rule: Rule) -> Callable[..., None]:
    def update_step(gradient: Any, variable: tf.Variable, rate: Any) -> None:
        with trying_speed_up("the optimizers' fused kernels"):
            if variable.dtype in _DTYPES and rule(gradient, variable, rate):
                return
        keras_step(gradient, variable, rate)

    return update_step


def _adam(optimizer: Any) -> Rule:
    shared: dict[tuple[str, tf.DType], dict[str, tf.Tensor]] = {}
    takes_sparse = _use.get() == "always"

    def numbers(rate: Any, dtype: tf.DType) -> dict[str, tf.Tensor]:
        given = {"lr": rate, "beta1": optimizer.beta_1, "beta2": optimizer.beta_2, "epsilon": optimizer.epsilon}
        cast = {name: keras.ops.cast(value, dtype.name) for name, value in given.items()}
        count = tf.cast(optimizer.iterations + 1, dtype)
        return {**cast, "beta1_power": cast["beta1"] ** count, "beta2_power": cast["beta2"] ** count}

    def update(gradient: Any, variable: tf.Variable, rate: Any) -> bool:
        if isinstance(gradient, tf.IndexedSlices) and not takes_sparse:
            return False
        if (place := (variable.device, variable.dtype)) not in shared:
            shared[place] = numbers(rate, variable.dtype)
        m, v = keras_internals.slots_of(optimizer, variable)
        dense = tf.cast(tf.convert_to_tensor(gradient), variable.dtype)  # Keras too decays every row.
        tf.raw_ops.ResourceApplyAdam(var=variable.handle, m=m.handle, v=v.handle, grad=dense, **shared[place])
        return True

    return update


def _sgd(optimizer: Any) -> Rule:
    def update(gradient: Any, variable: tf.Variable, rate: Any) -> bool:
        if isinstance(gradient, tf.IndexedSlices):
            return False
        rate, gradient = (keras.ops.cast(each, variable.dtype.name) for each in (rate, gradient))
        if optimizer.momentum == 0:
            tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=rate, delta=gradient)
            return True
        (velocity,) = keras_internals.slots_of(optimizer, variable)
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=variable.handle,
            accum=velocity.handle,
            lr=rate,
            grad=gradient,
            momentum=keras.ops.cast(optimizer.momentum, variable.dtype.name),
            use_nesterov=optimizer.nesterov,
        )
        return True

    return update
