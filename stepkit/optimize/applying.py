"""Hands gradients to an optimizer so that it does what it would do on one device.

Left alone, it clips each replica's gradients and checks them for overflow, and only then sums them.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.errors import StepkitError, listing
from stepkit.base.log import logger
from stepkit.compat import patches
from stepkit.compat.functions import shadowed, unconverted
from stepkit.compat.in_keras import keras_internals
from stepkit.compat.in_keras.nested_optimizers import is_multi_optimizer, updating_optimizers, with_inner_optimizers
from stepkit.distribute.replicas import sum_over_replicas
from stepkit.optimize.gradients import Gradients, are_finite, times
from stepkit.optimize.loss_scale import LossScale, provide_scaling, scales_by_itself, scaling_of
from stepkit.optimize.monitoring.observing import showing
from stepkit.optimize.shortcuts.kernels import updating_with_kernels
from stepkit.optimize.slots import provide_slots
from stepkit.step.state.inventory import Inventory, backing


class NoGradient(StepkitError):
    """Its message has `{}` where the models' names go, which only the step's inventory knows."""

    def __init__(self, cause: str, variables: Sequence[Any]) -> None:
        self.wording = (
            f"{cause} has no gradient for {{}}. Call the model under the tape (with minimize, inside forward), and "
            "look for stop_gradient, argmax, NumPy or the wrong model in the update."
        )
        self.variables = variables
        super().__init__(self.wording.replace("{}", "anything that it is to train"))


@contextmanager
def naming_untrained(inventory: Inventory) -> Iterator[None]:
    try:
        yield
    except NoGradient as error:
        inventory.refresh()
        untrained = {id(backing(each)) for each in error.variables}
        if not (names := {key.owner.name for key, each in inventory.variables.items() if id(each) in untrained}):
            raise
        raise StepkitError(error.wording.replace("{}", listing(names))) from None


def apply_summed(optimizer: keras.Optimizer, gradients: Gradients, variables: Sequence[Any]) -> None:
    """Call it in each replica, with gradients that are already summed over all of them."""
    scaling = scaling_of(optimizer)
    if isinstance(scaling, LossScale):
        unscaled = times(gradients, 1 / scaling.scale)
        _update(optimizer, optimizer.apply, unscaled, variables, skips_overflow=True)
    else:
        _update(optimizer, optimizer.apply, gradients, variables)


@contextmanager
def summing_first(optimizers: Iterable[keras.Optimizer]) -> Iterator[None]:
    """For a step that opens its own tape, and calls `optimizer.apply` itself."""
    with ExitStack() as stack:
        for optimizer in optimizers:
            stack.enter_context(shadowed(optimizer, {"apply": _summing_apply(optimizer, optimizer.apply)}))
        yield


def _summing_apply(optimizer: keras.Optimizer, apply: Callable[..., Any]) -> Callable[..., Any]:
    @unconverted
    def summing(grads: Any, trainable_variables: Any = None, **more: Any) -> Any:
        if patches.gradients_are_summed(optimizer) or tf.distribute.in_cross_replica_context() or not len(grads):
            return apply(grads, trainable_variables, **more)
        if keras.config.dtype_policy().compute_dtype == "float16" and not scales_by_itself(optimizer):
            logger.warning(
                f"The optimizer '{optimizer.name}' trains in float16 with no loss scale, so small gradients vanish. "
                "Use stepkit.minimize, or wrap it in keras.optimizers.LossScaleOptimizer and call scale_loss."
            )
        variables = None if trainable_variables is None else list(trainable_variables)
        if all(each is None for each in grads):
            raise NoGradient("The loss", variables or [])
        if variables is not None:
            provide_slots(optimizer, variables, variables)
        provide_scaling(optimizer, in_float16=False)
        return _update(optimizer, functools.partial(apply, **more), sum_over_replicas(list(grads)), variables)

    return summing


def _update(
    optimizer: keras.Optimizer,
    apply: Callable[..., Any],
    gradients: Gradients,
    variables: Sequence[Any] | None,
    *,
    skips_overflow: bool = False,
) -> None:
    """Outside the replicas, since only there may a branch hold an update."""
    scaling, family = scaling_of(optimizer), with_inner_optimizers(optimizer)
    if any(map(_needs_dense_gradients, family)):
        gradients = [None if each is None else tf.convert_to_tensor(each) for each in gradients]

    def in_replica(gradients: Gradients) -> None:
        # A MultiOptimizer counts the gradients against all that it was built on, frozen variables too.
        frozen = (
            len(keras_internals.trained_variables(optimizer)) - len(gradients) if is_multi_optimizer(optimizer) else 0
        )
        apply([*gradients, *[None] * frozen], variables)

    def across_replicas(strategy: tf.distribute.Strategy, gradients: Gradients, is_finite: Any) -> None:
        update = functools.partial(strategy.extended.call_for_each_replica, unconverted(in_replica), (gradients,))
        is_finite = strategy.experimental_local_results(is_finite)[0]  # All replicas have seen the same sum.
        inner = updating_optimizers(optimizer) if is_multi_optimizer(optimizer) else [optimizer]
        branches = any(each.gradient_accumulation_steps for each in inner)
        with (
            showing(optimizer, gradients, variables, is_finite),
            patches.applying_summed_gradients(family, strategy, branches=branches),
            updating_with_kernels(optimizer),
        ):
            tf.cond(is_finite, update, lambda: None) if skips_overflow else update()
        if scaling is not None and is_finite is not None:
            scaling.note(is_finite)

    checks = skips_overflow or isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    arguments = (gradients, are_finite(gradients) if checks else None)
    tf.distribute.get_replica_context().merge_call(unconverted(across_replicas), args=arguments)


def _needs_dense_gradients(optimizer: keras.Optimizer) -> bool:
    """For these, Keras does arithmetic that a sparse gradient does not have."""
    return bool(optimizer.loss_scale_factor or optimizer.gradient_accumulation_steps)
