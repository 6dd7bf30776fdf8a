"""Private TensorFlow names for making other graphs from a traced one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

Rule = Callable[[tf.Operation], tf.Tensor | None]  # What is to take the place of an op's one output, if anything.


def copy_of(op: tf.Operation, inputs: Iterable[tf.Tensor]) -> tf.Operation:
    """In the current graph, on the current device."""
    from tensorflow.python.ops import handle_data_util

    graph = tf.compat.v1.get_default_graph()
    for _, name in _functions_of(op):
        graph._add_function_recursive(op.graph._get_function(name))
    attrs = {name: value for name, value in op.node_def.attr.items() if name != "_class"}  # That names other ops.
    copy = graph._create_op_internal(op.type, list(inputs), [each.dtype for each in op.outputs], None, op.name, attrs)
    for old, new in zip(op.outputs, copy.outputs, strict=True):
        new.set_shape(old.shape)
        handle_data_util.copy_handle_data(old, new)
    return copy


def rewritten(function: Any, rule: Rule) -> Any:
    """A second function from the same trace, with its branches and loops. Errors still tell the user's line.

    The first stays as it is, since a function is a copy of its graph, taken when it is made.
    """
    with ExitStack() as undo:
        if not _apply(rule, function.graph, undo):
            return function
        return type(function).from_func_graph(function.graph, function.function_type, function._attrs)


def _apply(rule: Rule, graph: Any, undo: ExitStack) -> bool:
    has_changed = False
    for op in graph.get_operations():
        if op.type in ("If", "While", "StatelessIf", "StatelessWhile"):
            has_changed |= _apply_inside(rule, op, undo)
            continue
        with graph.as_default(), graph.device(op.device), graph.control_dependencies(op.control_inputs):
            better = rule(op)
        if better is not None:
            _redirect(op, better, undo)
            has_changed = True
    return has_changed


def _apply_inside(rule: Rule, op: tf.Operation, undo: ExitStack) -> bool:
    from tensorflow.python.eager.polymorphic_function import atomic_function
    from tensorflow.python.framework.ops import uid

    has_changed = False
    for attr, name in _functions_of(op):
        if _apply(rule, inner := op.graph._get_function(name).graph, undo):
            better = atomic_function.from_func_graph(f"{name}_{uid()}", inner, {})
            op.graph._add_function_recursive(better)
            op._set_func_attr(attr, better.name)
            undo.callback(op._set_func_attr, attr, name)
            has_changed = True
    return has_changed


def _redirect(op: tf.Operation, better: tf.Tensor, undo: ExitStack) -> None:
    (old,) = op.outputs
    better.set_shape(old.shape)
    for user, index in uses_of(old):
        user._update_input(index, better)
        undo.callback(user._update_input, index, old)
    for follower in op._control_outputs:
        before = follower.control_inputs
        _set_control_inputs(follower, [better.op if each is op else each for each in before])
        undo.callback(_set_control_inputs, follower, before)


def graphs_of(op: tf.Operation) -> dict[str, Any]:
    """Of its branches, its loop or the function that it calls, by the name of the attribute."""
    has_some = op.type.endswith(("If", "While", "PartitionedCall"))
    return {attr: op.graph._get_function(name).graph for attr, name in _functions_of(op)} if has_some else {}


def uses_of(tensor: tf.Tensor) -> list[tuple[tf.Operation, int]]:
    users = dict.fromkeys(tensor.consumers())
    return [(user, index) for user in users for index, each in enumerate(user.inputs) if each is tensor]


def _set_control_inputs(op: tf.Operation, inputs: list[tf.Operation]) -> None:
    op._remove_all_control_inputs()
    op._add_control_inputs(inputs)


def _functions_of(op: tf.Operation) -> Iterator[tuple[str, str]]:
    """The names of its attributes that hold functions, each with a function's name."""
    attrs = op.node_def.attr.items()
    return ((attr, each.name) for attr, value in attrs for each in (value.func, *value.list.func) if each.name)
