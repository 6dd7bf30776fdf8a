"""The loops inside the graph, one for each way in which data reaches it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from stepkit.base.process.memory import keeping_large_blocks
from stepkit.compat.in_tensorflow import tf_runtime
from stepkit.data.batches import DeviceFeed, StackedFeed, components, from_components
from stepkit.data.passes import IteratorFeed


class Call(NamedTuple):
    """Tensors, so that no value of theirs is compiled in."""

    start: tf.Tensor  # Steps before this call.
    phases: tf.Tensor  # Of `every`.
    limit: tf.Tensor
    totals: tf.Tensor


Step = Callable[[Any, tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]  # (batch, start, phases, index, totals)
Loop = Callable[[Any, Call], tuple[int, tf.Tensor]]  # From a feed to the steps done and the new totals.

CALL_SPEC = Call(
    tf.TensorSpec([], tf.int64),
    tf.TensorSpec([None], tf.int32),
    tf.TensorSpec([], tf.int32),
    tf.TensorSpec([None, 2], tf.float64),
)


def traced(function: Any, *signature: Any) -> Any:
    return function.get_concrete_function(*signature)


def over_stacked(spec: Any, step: Step) -> Loop:
    stacked = [tf.TensorSpec(tf.TensorShape([None]).concatenate(each.shape), each.dtype) for each in components(spec)]

    @tf.function(autograph=False)
    def loop(stacks: list[tf.Tensor], call: Call) -> tf.Tensor:
        # Unlike a gather, such a slice shares the stack's memory.
        return _repeat(step, call, lambda index: from_components(spec, [stack[index] for stack in stacks]))

    concrete = traced(loop, stacked, CALL_SPEC)

    def run(feed: StackedFeed, call: Call) -> tuple[int, tf.Tensor]:
        stacks = [tf.convert_to_tensor(stack, each.dtype) for stack, each in zip(feed.stacks, stacked, strict=True)]
        return feed.steps, concrete(stacks, call)

    return run


def without_a_loop(spec: Any, step: Step) -> Loop:
    """One step a call. It is quicker to trace and to optimise, which pays where only a few steps are run."""

    @tf.function(autograph=False)
    def once(parts: list[tf.Tensor], call: Call) -> tf.Tensor:
        return step(from_components(spec, parts), call.start, call.phases, tf.constant(0), call.totals)

    specs = components(spec)
    concrete = traced(once, specs, CALL_SPEC)

    def run(feed: StackedFeed, call: Call) -> tuple[int, tf.Tensor]:
        parts = [tf.convert_to_tensor(stack, each.dtype)[0] for stack, each in zip(feed.stacks, specs, strict=True)]
        return 1, concrete(parts, call)

    return run


def over_device_data(spec: Any, step: Step) -> Loop:
    """Compiled as a whole. It gathers, since XLA would compile a slice anew for each offset."""

    @tf.function(autograph=False, jit_compile=True)
    def loop(arrays: list[tf.Tensor], order: tf.Tensor, first: tf.Tensor, call: Call) -> tf.Tensor:
        def batch_at(index: tf.Tensor) -> Any:
            rows = tf.gather(order, first + index) if arrays else None
            return from_components(spec, [tf.gather(array, rows) for array in arrays])

        return _repeat(step, call, batch_at)

    def run(feed: DeviceFeed, call: Call) -> tuple[int, tf.Tensor]:
        with keeping_large_blocks():
            return feed.steps, loop(feed.arrays, feed.order, tf.constant(feed.first), call)

    return run


class _BetweenSteps:
    """An error ends a call with no outputs. These variables keep them for as long as the next batch is read."""

    def __init__(self) -> None:
        with tf.device("CPU:0"):
            self.steps = tf.Variable(0, dtype=tf.int64, trainable=False)  # 0 during a step.
            self.waited = tf.Variable(0.0, dtype=tf.float64, trainable=False)  # Seconds on the iterator.
        self.totals = tf.Variable(tf.zeros([0, 2], tf.float64), shape=CALL_SPEC.totals.shape, trainable=False)

    def next_batch(self, iterator: Any, steps: tf.Tensor, totals: tf.Tensor) -> Any:
        """It waits for the whole step, which a fault of the data would otherwise cancel half way."""
        effects = [op for op in tf.compat.v1.get_default_graph().get_operations() if op.op_def.is_stateful]
        with tf.control_dependencies([*effects, self.totals.assign(totals, read_value=False)]):
            noted = self.steps.assign(tf.cast(steps, tf.int64), read_value=False)
        with tf.control_dependencies([noted]):
            began = None if tf_runtime.is_op_determinism_on() else tf.timestamp()  # That forbids the clock.
        with tf.control_dependencies([noted if began is None else began]):
            following = iterator.get_next_as_optional()
        with tf.control_dependencies([following.has_value()]):
            self.steps.assign(0, read_value=False)
            if began is not None:
                self.waited.assign_add(tf.timestamp() - began, read_value=False)
        return following


def over_iterator(spec: Any, step: Step) -> Loop:
    # The waiting batch goes round the loop as its dense parts, whose shapes may change from batch to batch.
    parts, between = components(spec), _BetweenSteps()
    shapes = (CALL_SPEC.limit.shape, CALL_SPEC.totals.shape, CALL_SPEC.start.shape, [each.shape for each in parts])

    @tf.function(autograph=False)
    def loop(iterator: Any, waiting: Any, call: Call) -> Any:
        def body(index: tf.Tensor, totals: tf.Tensor, _: tf.Tensor, waiting: list[tf.Tensor]) -> Any:
            totals = step(from_components(spec, waiting), call.start, call.phases, index, totals)
            following = between.next_batch(iterator, index + 1, totals)
            place, *waiting = tf.cond(
                following.has_value(),
                lambda: components(following.get_value()),
                lambda: [tf.constant(-1, tf.int64), *waiting],
            )
            return index + 1, totals, place, waiting

        def goes_on(index: tf.Tensor, totals: tf.Tensor, place: tf.Tensor, _: Any) -> tf.Tensor:
            return (index < call.limit) & (place > 0)

        state = (0, call.totals, tf.constant(1, tf.int64), waiting)
        between.waited.assign(0.0, read_value=False)
        return *tf.while_loop(goes_on, body, state, shapes, parallel_iterations=1), between.waited.read_value()

    def run(feed: IteratorFeed, call: Call) -> tuple[int, tf.Tensor]:
        concrete = traced(loop, feed.iterator, parts, CALL_SPEC)
        try:
            steps, totals, place, waiting, waited = concrete(feed.iterator, components(feed.batch), call)
        except tf.errors.OpError as error:
            if not (steps := int(between.steps)):
                raise
            feed.index, feed.fault.error = feed.index + steps, error
            return steps, between.totals.read_value()
        feed.index, feed.batch, feed.waited = int(place), from_components(spec, waiting), float(waited)
        return int(steps), totals

    return run


LOOPS: dict[type, Callable[[Any, Step], Loop]] = {
    StackedFeed: over_stacked,
    DeviceFeed: over_device_data,
    IteratorFeed: over_iterator,
}


def _repeat(step: Step, call: Call, batch_at: Callable[[tf.Tensor], Any]) -> tf.Tensor:
    def body(index: tf.Tensor, totals: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return index + 1, step(batch_at(index), call.start, call.phases, index, totals)

    return tf.while_loop(lambda index, _: index < call.limit, body, (0, call.totals), parallel_iterations=1)[1]
