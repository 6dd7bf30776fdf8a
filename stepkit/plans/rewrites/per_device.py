"""A step on several replicas, in which XLA compiles each replica's work between the all-reduces."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stepkit.compat.in_tensorflow import tf_rewriting
from stepkit.data.batches import components
from stepkit.plans.rewrites.stages import Stage, is_collective, stages_of

_LEAST_OPS = 8  # Fewer are not worth a compiler's time.

Values = dict[Any, tf.Tensor]  # By the `ref()` of a tensor in the trace.


class PerDevice:
    """Called in a graph, in place of the traced function."""

    def __init__(self, function: Any, strategy: tf.distribute.Strategy) -> None:
        self._function = function
        self._replicas = strategy.num_replicas_in_sync
        captures = zip(function.inputs[::-1], function.captured_inputs[::-1], strict=False)
        self._captured = {inner.ref(): outer for inner, outer in captures}
        stages = stages_of(function, list(strategy.extended.worker_devices))
        self._stages = [(stage, self._compiled(stage)) for stage in stages]

    def alone(self, batch: Any) -> tf.Tensor:
        """It meets no other worker and gives a wrong result, but compiles the same stages."""
        return self(batch, alone=True)

    def __call__(self, batch: Any, *, alone: bool = False) -> tf.Tensor:
        arguments = zip(self._function.inputs, components(batch), strict=False)
        values = self._captured | {inner.ref(): outer for inner, outer in arguments}
        copies: dict[tf.Operation, tf.Operation] = {}
        for stage, compiled in self._stages:
            if compiled is not None:
                compiled(values)
                continue
            for op in stage.ops:
                with tf.device(op.device):
                    if alone and is_collective(op) and op.type != "CollectiveAssignGroupV2":
                        times = self._replicas if "Gather" in op.type else 1
                        values[op.outputs[0].ref()] = _repeated(_value_of(op.inputs[0], values), times)
                    else:
                        _repeat(op, values, copies)
        return _value_of(self._function.outputs[0], values)

    def _compiled(self, stage: Stage) -> Callable[[Values], None] | None:
        if stage.device is None or len(stage.ops) < _LEAST_OPS:
            return None
        inside = set(stage.ops)
        used = (each for op in stage.ops for each in op.inputs if each.op not in inside and each.op.type != "Const")
        inputs = [ref for ref in dict.fromkeys(each.ref() for each in used) if ref not in self._captured]
        made = (each for op in stage.ops for each in op.outputs)
        outputs = [
            each.ref() for each in made if each is self._function.outputs[0] or not inside.issuperset(each.consumers())
        ]

        @functools.partial(tf.function, autograph=False, jit_compile=True)
        def compiled(given: list[tf.Tensor]) -> list[tf.Tensor]:
            values, copies = self._captured | dict(zip(inputs, given, strict=True)), dict[Any, Any]()
            for op in stage.ops:
                _repeat(op, values, copies)
            return [values[ref] for ref in outputs]

        def call(values: Values) -> None:
            with tf.device(stage.device):
                values.update(zip(outputs, compiled([values[ref] for ref in inputs]), strict=True))

        return call


def _repeat(op: tf.Operation, values: Values, copies: dict[tf.Operation, tf.Operation]) -> None:
    """Between stages, `tf.function` puts the effects on each variable in order again."""
    inputs = [tf.compat.v1.get_default_graph().capture(_value_of(each, values)) for each in op.inputs]
    with tf.control_dependencies([copies[each] for each in op.control_inputs if each in copies]):
        copies[op] = tf_rewriting.copy_of(op, inputs)
    values.update(zip((each.ref() for each in op.outputs), copies[op].outputs, strict=True))


def _value_of(tensor: tf.Tensor, values: Values) -> tf.Tensor:
    return tf_rewriting.copy_of(tensor.op, []).outputs[0] if tensor.op.type == "Const" else values[tensor.ref()]


def _repeated(tensor: tf.Tensor, times: int) -> tf.Tensor:
    return tensor if times == 1 else tf.concat([tensor] * times, 0)
