"""The loops inside the graph, one for each way in which data reaches it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stepkit.data.batches import Block, components, from_components
from stepkit.data.passes import Pipe

Step = Callable[[Any, tf.Tensor, tf.Tensor], tf.Tensor]  # (batch, index in this call, totals) to totals.
StepFrom = Callable[[tf.Tensor], Step]  # Given the number of steps before this call.

_START = tf.TensorSpec([], tf.int64)
_COUNT = tf.TensorSpec([], tf.int32)
_TOTALS = tf.TensorSpec([None, 2], tf.float64)


def traced(function: Any, *signature: Any) -> Any:
    return function.get_concrete_function(*signature)


def over_block(spec: Any, step_from: StepFrom) -> Callable[[Block, int, tf.Tensor], tf.Tensor]:
    stacked = [tf.TensorSpec(tf.TensorShape([None]).concatenate(each.shape), each.dtype) for each in components(spec)]

    @tf.function(autograph=False, input_signature=[stacked, _START, _COUNT, _TOTALS])
    def loop(stacks: list[tf.Tensor], start: tf.Tensor, steps: tf.Tensor, totals: tf.Tensor) -> tf.Tensor:
        step = step_from(start)

        def body(index: tf.Tensor, totals: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            batch = from_components(spec, [tf.gather(stack, index) for stack in stacks])
            return index + 1, step(batch, index, totals)

        return tf.while_loop(lambda index, _: index < steps, body, (0, totals), parallel_iterations=1)[1]

    concrete = traced(loop)

    def run(block: Block, start: int, totals: tf.Tensor) -> tf.Tensor:
        stacks = [tf.convert_to_tensor(stack, each.dtype) for stack, each in zip(block.stacks, stacked, strict=True)]
        return concrete(stacks, tf.constant(start, tf.int64), tf.constant(block.steps), totals)

    return run


def over_pipe(spec: Any, step_from: StepFrom) -> Callable[[Pipe, int, int, tf.Tensor], tuple[int, tf.Tensor]]:
    # The waiting batch goes round the loop as its dense parts, whose shapes may change from batch to batch.
    parts = components(spec)
    shapes = (_COUNT.shape, _TOTALS.shape, _START.shape, [each.shape for each in parts])

    @tf.function(autograph=False)
    def loop(iterator: Any, waiting: Any, start: tf.Tensor, limit: tf.Tensor, totals: tf.Tensor) -> Any:
        step = step_from(start)

        def body(index: tf.Tensor, totals: tf.Tensor, _: tf.Tensor, waiting: list[tf.Tensor]) -> Any:
            totals = step(from_components(spec, waiting), index, totals)
            following = iterator.get_next_as_optional()
            place, *waiting = tf.cond(
                following.has_value(),
                lambda: components(following.get_value()),
                lambda: [tf.constant(-1, tf.int64), *waiting],
            )
            return index + 1, totals, place, waiting

        def goes_on(index: tf.Tensor, totals: tf.Tensor, place: tf.Tensor, _: Any) -> tf.Tensor:
            return (index < limit) & (place > 0)

        state = (0, totals, tf.constant(1, tf.int64), waiting)
        return tf.while_loop(goes_on, body, state, shapes, parallel_iterations=1)

    def run(pipe: Pipe, start: int, limit: int, totals: tf.Tensor) -> tuple[int, tf.Tensor]:
        traced = loop.get_concrete_function(pipe.iterator, parts, _START, _COUNT, _TOTALS)
        arguments = (components(pipe.batch), tf.constant(start, tf.int64), tf.constant(limit), totals)
        steps, totals, place, waiting = traced(pipe.iterator, *arguments)
        pipe.index, pipe.batch = int(place), from_components(spec, waiting)
        return int(steps), totals

    return run
