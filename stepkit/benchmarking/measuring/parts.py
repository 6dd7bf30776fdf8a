"""The step with one part after another taken away. The time that each saves is the time that the part takes.

A profile could not tell: parts overlap, and a compiled step is one op.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import tensorflow as tf

from stepkit.compat.all_reduces import skipping_all_reduces
from stepkit.compat.functions import shadowed, unconverted
from stepkit.data.sources.cached import CachedPass
from stepkit.data.stream import Stream
from stepkit.driver.timing import CallSizer
from stepkit.optimize.gradients import Gradients, tensors_in
from stepkit.plans.graph import GraphPlan
from stepkit.plans.plan import Plan
from stepkit.plans.xla.compiled import XlaPlan


class Twin(CallSizer):
    """A plan like the given one, on one cached batch. Its steps are traced and run inside `changed`."""

    def __init__(self, plan: Plan, batch: CachedPass, changed: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__(type(plan)(plan.task, Stream(batch, 0, for_training=True)))
        self._changed = changed
        self.plan.specs = plan.specs
        if isinstance(self.plan, XlaPlan):
            self.plan.has_checked = True

    def advance(self, *limits: int | None) -> int:
        with self._changed():
            return super().advance(*limits)


def without_input(plan: Plan, batch: CachedPass) -> Twin:
    twin = Twin(plan, batch, nullcontext)
    if isinstance(twin.plan, GraphPlan) and isinstance(plan, GraphPlan):
        twin.plan.share_traces_of(plan)
    return twin


def without_optimizer(plan: Plan, batch: CachedPass, *, all_reduces: bool = True) -> Twin:
    """It has no input either."""
    setup = plan.task.setup
    apply = _idle_apply(setup.strategy)

    @contextmanager
    def changed() -> Iterator[None]:
        with ExitStack() as stack, nullcontext() if all_reduces else skipping_all_reduces():
            for optimizer in setup.inventory.optimizers.values():
                stack.enter_context(shadowed(optimizer, {"apply": apply}))
            yield

    return Twin(plan, batch, changed)


def has_one_shape(plan: Plan) -> bool:
    """Whether one batch can stand for all, apart from a short last one."""
    specs = [*plan.specs.known, plan.stream.upcoming().spec()]  # The eager plan notes only the first.
    shapes = [[leaf.shape for leaf in tf.nest.flatten(spec) if leaf is not None] for spec in specs]
    return len(plan.specs.known) <= 2 and all(
        shape.rank == 0 or (shape[1:].is_fully_defined() and shape[1:] == first[1:])
        for each in shapes
        for shape, first in zip(each, shapes[0], strict=True)
    )


def replica_variable(strategy: tf.distribute.Strategy, dtype: tf.DType) -> tf.Variable:
    """A zero, to which each replica adds without waiting for the others."""
    with strategy.scope():
        return tf.Variable(
            tf.zeros([], dtype),
            trainable=False,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
        )


def _idle_apply(strategy: tf.distribute.Strategy) -> Callable[..., None]:
    """Gradients that nothing reads would be pruned, so they go to a branch that is never taken."""
    sink = replica_variable(strategy, tf.float32)

    @unconverted
    def apply(grads: Gradients, *_: Any, **__: Any) -> None:
        tensors = tensors_in(list(grads))

        def read_all() -> tf.Tensor:
            sums = [tf.cast(tf.reduce_sum(each), tf.float32) for each in tensors]
            return tf.sort([0.0, *sums])[0]  # XLA would run a branch of mere sums without asking.

        with tf.control_dependencies(tensors):  # Or TensorFlow would move the backward pass into the branch.
            is_taken = sink.read_value() > 0
        sink.assign(tf.cond(is_taken, read_all, lambda: 0.0))

    return apply
