"""Keeps the reads and writes of a variable in the order in which they were traced.

TensorFlow's graph optimiser drops each control edge that another path implies, and then takes out `IdentityN`s, though
such a path may lead from one of their inputs to another's output. A write can then overtake a read. Each all-reduce
and custom gradient holds that op, which has no use once the gradients are taken, so it is bypassed beforehand.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from stepkit.compat.in_tensorflow import tf_rewriting
from stepkit.compat.in_tensorflow.tf_graphs import must_compile, nodes_in

_INLINED = ("If", "Case", "While", "PartitionedCall")


def in_traced_order(function: Any, *edits: tf_rewriting.Edit) -> Any:
    """The function to run in its place, after any other edits. It cannot be differentiated."""
    # Looking first takes no private name, so a step without that op still trains where one is gone.
    if any(node.op == "IdentityN" for node in nodes_in(function.graph)):
        edits = (*edits, _bypass_all)
    return tf_rewriting.rewritten(function, *edits)


def keep_in_order(ops: Iterable[tf.Operation]) -> None:
    """For ops of a graph that is still being built, once all their users are there."""
    _bypass_all(ops, ExitStack())


def _bypass_all(ops: Iterable[tf.Operation], undo: ExitStack) -> bool:
    has_changed = False
    for op in ops:
        if op.type == "IdentityN":
            tf_rewriting.bypass(op, undo)
            has_changed = True
        elif op.type.endswith(_INLINED) and not must_compile(op.node_def):  # The optimiser leaves XLA's alone.
            has_changed |= tf_rewriting.redefine_functions(op, _bypassed, undo)
    return has_changed


def _bypassed(function: Any) -> Any:
    """Its graph is put back at once, since a user's `tf.function` may yet be differentiated."""
    graph = function.graph
    with ExitStack() as undo:
        if not _bypass_all(graph.get_operations(), undo):
            return function
        # A gradient adds outputs to a graph, which a function that was made from it earlier does not have.
        count = len(function.definition.signature.output_arg)
        undo.callback(setattr, graph, "outputs", graph.outputs)
        graph.outputs = list(map(_source_of, graph.outputs[:count]))
        return tf_rewriting.defined_anew(function)


def _source_of(tensor: tf.Tensor) -> tf.Tensor:
    return _source_of(tensor.op.inputs[tensor.value_index]) if tensor.op.type == "IdentityN" else tensor
