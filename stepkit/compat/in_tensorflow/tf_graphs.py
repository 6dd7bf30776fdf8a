"""Private TensorFlow names for tracing and for looking into graphs.

What only XLA and `check` need is imported late, so that training works without it.
"""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph

from stepkit.base.errors import StepkitError

# Otherwise AutoGraph puts a stack trace in front of the message.
StepkitError.ag_pass_through = True  # type: ignore[attr-defined]


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets `function` use `if` and `for` on tensors, without converting stepkit's own code around it."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return autograph.convert(recursive=True, conversion_ctx=enabled)(function)


def branching(condition: tf.Tensor, if_so: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`tf.cond`, for branches that call a function with collective ops.

    Those get a new key at each call of the graph, which a branch can take only from the graph around it.
    """

    def branch(function: Callable[[], Any]) -> Any:
        graph = tf.compat.v1.get_default_graph()

        def from_outside(*arguments: Any, **keywords: Any) -> Any:
            with graph.outer_graph.as_default():
                value = graph.outer_graph.capture_call_time_value(*arguments, **keywords)
            return tf.nest.map_structure(graph.capture, value, expand_composites=True)

        graph.capture_call_time_value = from_outside
        return function()

    return tf.cond(condition, lambda: branch(if_so), lambda: branch(otherwise))


def is_xla_compiled(function: Any) -> bool:
    return bool(function._jit_compile)


def nodes_in(graph: tf.Graph) -> Iterator[Any]:
    """Its own, and those of the functions that it calls."""
    definition = graph.as_graph_def()
    yield from definition.node
    yield from (node for called in definition.library.function for node in called.node_def)


def is_stateful(op_type: str) -> bool:
    from tensorflow.python.framework import op_def_registry

    return bool(getattr(op_def_registry.get(op_type), "is_stateful", False))  # The name of a function has no entry.


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


@contextmanager
def watching_ops(watch: Callable[[str, Any, Any, bool], Any]) -> Iterator[None]:
    """Calls `watch(type, inputs, outputs, is_traced)` after each op. In a trace it may return other outputs."""

    def callback(op_type: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> Any:
        return watch(tf.compat.as_str(op_type), inputs, outputs or (), graph is not None)

    with _calling_back(callback):
        yield


@contextmanager
def watching_traced_ops(op_types: Container[str], watch: Callable[[tf.Operation], None]) -> Iterator[None]:
    """Calls `watch` on each such op that this thread adds to a graph, in branches and loops too."""

    def callback(op_type: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> None:
        if graph is not None and tf.compat.as_str(op_type) in op_types:
            watch(outputs[0].op if outputs else graph.get_operations()[-1])

    with _calling_back(callback):
        yield


@contextmanager
def _calling_back(callback: Callable[..., Any]) -> Iterator[None]:
    from tensorflow.python.framework import op_callbacks

    def handing_on(op_type: Any, inputs: Any, attrs: Any, outputs: Any, *more: Any, **named: Any) -> Any:
        """Each callback gets what the one before has returned, so a None would undo that one's replacement."""
        replaced = callback(op_type, inputs, attrs, outputs, *more, **named)
        return list(outputs) if replaced is None and outputs else replaced  # An op gives a list, not a tuple.

    op_callbacks.add_op_callback(handing_on)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(handing_on)


def called_functions(graph: Any) -> list[tuple[Any, bool]]:
    """The graphs that the ops of this one call, each with whether it is a branch or a loop, not a `tf.function`."""
    names = {
        function.name: not op.type.endswith("PartitionedCall")
        for op in graph.get_operations()
        if op.type.endswith(("PartitionedCall", "If", "While", "Case")) and not must_compile(op.node_def)
        for value in op.node_def.attr.values()
        for function in (value.func, *value.list.func)
    }
    return [(graph._get_function(name).graph, is_inner) for name, is_inner in names.items() if name]


def shape_behind(handle: tf.Tensor) -> tf.TensorShape:
    """Of a variable."""
    from tensorflow.python.ops import handle_data_util

    data = handle_data_util.get_resource_handle_data(handle)
    return tf.TensorShape(data.shape_and_type[0].shape if data.is_set and data.shape_and_type else None)


def enclosing_function(graph: Any) -> Any:
    """The graph of the `tf.function` that holds this branch or loop."""
    while graph.is_control_flow_graph:
        graph = graph.outer_graph
    return graph


def must_compile(node: Any) -> bool:
    """Whether this node of a graph calls a function with `jit_compile=True`."""
    return "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b
