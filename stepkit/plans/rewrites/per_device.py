"""A step on several replicas, in which XLA compiles each replica's work between the all-reduces."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stepkit.compat.in_tensorflow import tf_rewriting
from stepkit.compat.in_tensorflow.tf_order import keep_in_order
from stepkit.data.batches import components
from stepkit.plans.rewrites.stages import Stage, is_collective, ops_of, stages_of

_LEAST_OPS = 8  # Fewer are not worth a compiler's time.

Values = dict[Any, tf.Tensor]  # By the `ref()` of a tensor in the trace.


class PerDevice:
    """Called in a graph, in place of the traced function."""

    def __init__(self, function: Any, strategy: tf.distribute.Strategy) -> None:
        self._function = function
        self._replicas = strategy.num_replicas_in_sync
        self._captured = {inner.ref(): outer for outer, inner in function.graph.captures}
        stages = stages_of(function, list(strategy.extended.worker_devices))
        self._stages = [(stage, self._compiled(stage)) for stage in stages]

    def alone(self, batch: Any) -> tf.Tensor:
        """It meets no other worker and gives a wrong result, but compiles the same stages."""
        return self(batch, alone=True)

    def __call__(self, batch: Any, *, alone: bool = False) -> tf.Tensor:
        # The keys of collective ops are captured anew for each call.
        arguments = [*components(batch), *self._function.captured_inputs]
        values = dict(zip((each.ref() for each in self._function.inputs), arguments, strict=True))
        copies: dict[tf.Operation, tf.Operation] = {}
        for stage, compiled in self._stages:
            if compiled is not None:
                compiled(values)
                continue
            for op in stage.ops:
                with tf.device(op.device):
                    (self._repeat_alone if alone else _repeat)(op, values, copies)
        keep_in_order(copies.values())
        return _value_of(self._function.outputs[0], values)

    def _repeat_alone(self, op: tf.Operation, values: Values, copies: dict[tf.Operation, tf.Operation]) -> None:
        """As if every replica had this one's values."""
        if not is_collective(op) or op.type == "CollectiveAssignGroupV2":
            return _repeat(op, values, copies)
        given, graphs = [_value_of(each, values) for each in op.inputs], tf_rewriting.graphs_of(op)
        if op.type.endswith("If"):
            branches = (
                functools.partial(self._run_alone, graphs[f"{each}_branch"], given[1:]) for each in ("then", "else")
            )
            results = tf.nest.flatten(tf.cond(given[0], *branches))
        elif graphs:
            results = self._run_alone(graphs["f"], given)
        else:
            results = [tf.concat([given[0]] * self._replicas, 0) if "Gather" in op.type else given[0]]
        return values.update(zip((each.ref() for each in op.outputs), results, strict=True))

    def _run_alone(self, graph: Any, given: list[tf.Tensor]) -> list[tf.Tensor]:
        values, copies = dict(zip((each.ref() for each in graph.inputs), given, strict=True)), dict[Any, Any]()
        for op in ops_of(graph):
            with tf.device(op.device):
                self._repeat_alone(op, values, copies)
        return [_value_of(each, values) for each in graph.outputs]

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
