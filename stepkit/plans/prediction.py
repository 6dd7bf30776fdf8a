"""Runs a step's `predict` over some data, a batch a call."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.compat.in_tensorflow.tf_graphs import nodes_in
from stepkit.compat.in_tensorflow.tf_order import in_traced_order
from stepkit.data.batches import as_tensors
from stepkit.data.specs import Specs, with_few_rows_open
from stepkit.data.stream import Stream
from stepkit.distribute.gathering import gather
from stepkit.distribute.replicas import spans_workers
from stepkit.plans.kept import Traces
from stepkit.plans.tracing.audit import STATEFUL_RANDOM_OP
from stepkit.plans.tracing.task import Task
from stepkit.step.building import building_outside_the_graph
from stepkit.step.python_draws import PythonDraws
from stepkit.step.train_step import refuse_every


def predictions(traces: Traces, stream: Stream, steps: int | None, *, eagerly: bool) -> Any:
    """What it returns for each batch, joined along the first axis."""
    task = traces.task
    specs, strategy, found = Specs(), task.setup.strategy, list[Any]()
    task.gets_own_rows = stream.holds_own_rows
    is_on_workers = spans_workers(strategy)

    def digest(outputs: Any, _: Any) -> Any:
        return gather(_checked(task, outputs)) if is_on_workers else _checked(task, outputs)

    def call(batch: Any) -> list[Any]:
        """The batch's rows in parts. Those of one machine are joined on the host, which takes any dtype."""
        with building_outside_the_graph(task.setup.inventory):
            outputs = task.call(batch, refuse_every, digest)
        return list(strategy.experimental_local_results(outputs)[: 1 if is_on_workers else None])

    @functools.cache
    def traced(index: int) -> Any:
        spec = with_few_rows_open(specs.known[index], strategy.num_replicas_in_sync)
        return traces.of(spec, lambda: _trace(traces, call, spec))

    while len(found) != steps and not (current := stream.current).ended:
        function = call if eagerly else traced(specs.index_for(current.spec()))
        task.reseed(len(found))
        found.append(tf.nest.map_structure(np.asarray, function(as_tensors(current.peek()))))
        stream.moved(current.skip(1))
        if stream.reads_the_model and len(found) != steps:
            stream.look()
    return tf.nest.map_structure(functools.partial(_joined, task), *(part for parts in found for part in parts))


def _trace(traces: Traces, call: Callable[[Any], Any], spec: Any) -> Any:
    draws = PythonDraws(traces.task.record.step)
    function = tf.function(call, autograph=False).get_concrete_function(spec)
    traces.task.setup.inventory.refresh()  # A layer that was built just now may hold a generator.
    if draws.used() or any(STATEFUL_RANDOM_OP.fullmatch(node.op) for node in nodes_in(function.graph)):
        traces.can_repeat = False
    return in_traced_order(function)


def _checked(task: Task, outputs: Any) -> Any:
    def tensor(leaf: Any) -> tf.Tensor:
        is_dense = leaf is not None and not isinstance(leaf, tf.RaggedTensor | tf.SparseTensor)
        if not is_dense or (leaf := tf.convert_to_tensor(leaf)).shape.rank == 0:
            raise StepkitError(f"{task.record.name}.predict must return dense tensors with one row an example.")
        return tf.cast(leaf, tf.float32) if leaf.dtype == tf.bfloat16 else leaf  # NumPy's files have no such type.

    return tf.nest.map_structure(tensor, outputs)


def _joined(task: Task, *parts: np.ndarray) -> np.ndarray:
    parts = tuple(filter(len, parts)) or parts  # An empty share has no say in the shape of a row.
    if len(shapes := sorted({each.shape[1:] for each in parts})) > 1:
        raise StepkitError(
            f"{task.record.name}.predict returns rows of shape {shapes[0]} for one batch and {shapes[1]} for another. "
            "Pad them to one shape."
        )
    return np.concatenate(parts)
