"""Private TensorFlow names for making other graphs from a traced one."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

Rule = Callable[[tf.Operation], tf.Tensor | None]  # What is to take the place of an op's one output, if anything.
Edit = Callable[[list[tf.Operation], ExitStack], bool]  # Takes a graph's ops, and tells whether it changed any.


def copy_of(op: tf.Operation, inputs: Iterable[tf.Tensor]) -> tf.Operation:
    """In the current graph, on the current device."""
    from tensorflow.python.ops import handle_data_util

    graph = tf.compat.v1.get_default_graph()
    for function in itertools.chain(*_functions_of(op).values()):
        graph._add_function_recursive(function)
    attrs = {name: value for name, value in op.node_def.attr.items() if name != "_class"}  # That names other ops.
    copy = graph._create_op_internal(op.type, list(inputs), [each.dtype for each in op.outputs], None, op.name, attrs)
    for old, new in zip(op.outputs, copy.outputs, strict=True):
        new.set_shape(old.shape)
        handle_data_util.copy_handle_data(old, new)
    return copy


def rewritten(function: Any, *edits: Edit) -> Any:
    """A second function from the same trace, with its branches and loops. Errors still tell the user's line.

    The first stays as it is, since a function is a copy of its graph, taken when it is made.
    """
    with ExitStack() as undo:
        changes = [edit(function.graph.get_operations(), undo) for edit in edits]
        if not any(changes):
            return function
        return type(function).from_func_graph(function.graph, function.function_type, function._attrs)


def apply_rule(rule: Rule, ops: Iterable[tf.Operation], undo: ExitStack) -> bool:
    def applied_inside(function: Any) -> Any:
        return defined_anew(function) if apply_rule(rule, function.graph.get_operations(), undo) else function

    has_changed = False
    for op in ops:
        if op.type in ("If", "While", "StatelessIf", "StatelessWhile"):
            has_changed |= redefine_functions(op, applied_inside, undo)
            continue
        with op.graph.as_default(), op.graph.device(op.device), op.graph.control_dependencies(op.control_inputs):
            better = rule(op)
        if better is not None:
            better.set_shape(op.outputs[0].shape)
            _redirect(op, [better], undo)
            has_changed = True
    return has_changed


def redefine_functions(op: tf.Operation, redefine: Callable[[Any], Any], undo: ExitStack) -> bool:
    """Its branches, its loop or the function that it calls each become `redefine(function)`."""
    has_changed = False
    for attr, old in _functions_of(op).items():
        if (new := list(map(redefine, old))) != old:
            _set_functions(op, attr, new)
            undo.callback(_set_functions, op, attr, old)
            has_changed = True
    return has_changed


def defined_anew(function: Any) -> Any:
    """From its graph as that is now."""
    from tensorflow.python.eager.polymorphic_function import atomic_function
    from tensorflow.python.framework.ops import uid

    name = f"{tf.compat.as_str(function.name)}_{uid()}"
    return atomic_function.from_func_graph(name, function.graph, dict(function.attributes))


def bypass(op: tf.Operation, undo: ExitStack) -> None:
    """For an op that hands on its inputs. Those after it still wait for what it waited for."""
    if op.control_inputs:
        for user in [*(user for each in op.outputs for user in each.consumers()), *op._control_outputs]:
            _wait_for(user, [*user.control_inputs, *op.control_inputs], undo)
    _redirect(op, list(op.inputs), undo)


def _redirect(op: tf.Operation, others: list[tf.Tensor], undo: ExitStack) -> None:
    for old, new in zip(op.outputs, others, strict=True):
        for user, index in uses_of(old):
            user._update_input(index, new)
            undo.callback(user._update_input, index, old)
    for follower in op._control_outputs:
        kept = [each for each in follower.control_inputs if each is not op]
        _wait_for(follower, [*kept, *(each.op for each in others)], undo)


def graphs_of(op: tf.Operation) -> dict[str, Any]:
    """Of its branches, its loop or the function that it calls, by the name of the attribute."""
    has_some = op.type.endswith(("If", "While", "PartitionedCall"))
    return {attr: function.graph for attr, (function,) in _functions_of(op).items()} if has_some else {}


def uses_of(tensor: tf.Tensor) -> list[tuple[tf.Operation, int]]:
    users = dict.fromkeys(tensor.consumers())
    return [(user, index) for user in users for index, each in enumerate(user.inputs) if each is tensor]


def _wait_for(op: tf.Operation, others: list[tf.Operation], undo: ExitStack) -> None:
    undo.callback(_set_control_inputs, op, op.control_inputs)
    _set_control_inputs(op, list(dict.fromkeys(others)))


def _set_control_inputs(op: tf.Operation, inputs: list[tf.Operation]) -> None:
    op._remove_all_control_inputs()
    op._add_control_inputs(inputs)


def _set_functions(op: tf.Operation, attr: str, functions: list[Any]) -> None:
    for each in functions:
        op.graph._add_function_recursive(each)
    names = [each.name for each in functions]
    if op.node_def.attr[attr].HasField("func"):
        op._set_func_attr(attr, *names)
    else:
        op._set_func_list_attr(attr, names)


def _functions_of(op: tf.Operation) -> dict[str, list[Any]]:
    """By the name of each attribute that holds some. Only a `Case` has several in one."""
    named = {attr: (value.func, *value.list.func) for attr, value in op.node_def.attr.items()}
    found = {attr: [op.graph._get_function(each.name) for each in held if each.name] for attr, held in named.items()}
    return {attr: functions for attr, functions in found.items() if functions}
