"""A copy of a traced function that also returns its FLOPs.

Only a run knows the open axes and the turns of each loop. So beside each product the copy reads the sizes, and each
call, branch and loop hands its sum out as one more result, which works under XLA too.
"""

import copy
import functools
import uuid
from typing import Any

import tensorflow as tf

from stepkit.benchmarking.graphs import calls
from stepkit.benchmarking.graphs.products import Cost, cost_of, hides_products
from stepkit.compat.in_tensorflow.tf_function_defs import call_definitions

_SUM = "stepkit_flops"
_INT64 = tf.int64.as_datatype_enum


class Uncountable(Exception):
    """The message is the reason, as a clause."""


class Counter:
    def __init__(self, function: Any) -> None:
        self._function, scope = function, calls.scope_of(function)
        self._running = calls.running_ops(scope)
        self._definitions: list[Any] = []
        self._counting(scope)

    def run(self, arguments: list[tf.Tensor]) -> int:
        """It has all the effects of the function."""
        return int(call_definitions(self._definitions, [*arguments, *self._function.captured_inputs])[-1])

    def _counting(self, scope: calls.Scope, *, is_in_a_loop: bool = False) -> str:
        """Defines the copy of one function, and gives its name."""
        definition = _renamed(scope.definition)
        terms = [_add_argument(definition) if is_in_a_loop else _zero(definition)]
        for node in list(definition.node_def):
            if (scope, node.name) in self._running:
                terms += self._terms(scope, definition, node)
        total = _add_node(definition, "AddN", terms, N={"i": len(terms)}, T={"type": _INT64})
        definition.signature.output_arg.add(name=f"{_SUM}_after", type=_INT64)
        definition.ret[f"{_SUM}_after"] = f"{total}:sum:0"
        self._definitions.append(definition)
        return definition.signature.name

    def _terms(self, scope: calls.Scope, definition: Any, node: Any) -> list[str]:
        if (cost := cost_of(node)) is not None:
            return [_add_cost(definition, cost, node.device)]
        callees = scope.callees[node.name]
        if node.op not in calls.CALLS | calls.BRANCHES | calls.LOOPS:
            if hides_products(node) or any(cost_of(each) for callee in callees for each in callee.all_nodes()):
                raise Uncountable(f"the graph does not show what the step computes inside {node.op}")
            return []
        if not any(map(self._multiplies, callees)):
            return []
        if not calls.is_decided_by_shapes(scope, node):
            what = "how often a loop" if node.op in calls.LOOPS else "whether a branch"
            raise Uncountable(f"the values of tensors decide {what} with matrix products runs")
        return [
            self._through_loop(definition, node, *callees) if node.op in calls.LOOPS else self._through(node, callees)
        ]

    def _multiplies(self, scope: calls.Scope) -> bool:
        running = [node for name, node in scope.nodes.items() if (scope, name) in self._running]
        callees = (callee for node in running for callee in scope.callees[node.name])
        return any(cost_of(node) or hides_products(node) for node in running) or any(map(self._multiplies, callees))

    def _through(self, node: Any, callees: list[calls.Scope]) -> str:
        for function, callee in zip(calls.functions_of(node), callees, strict=True):
            function.name = self._counting(callee)
        return _add_output(node, "Tout")

    def _through_loop(self, definition: Any, node: Any, body: calls.Scope, condition: calls.Scope) -> str:
        if self._multiplies(condition):
            raise Uncountable("the condition of a loop holds matrix products")
        self._definitions.append(asks := _renamed(condition.definition))
        _add_argument(asks)
        node.attr["cond"].func.name = asks.signature.name
        node.attr["body"].func.name = self._counting(body, is_in_a_loop=True)
        node.input.insert(len(body.arguments), _zero(definition))
        return _add_output(node, "T")


def _renamed(definition: Any) -> Any:
    definition = copy.deepcopy(definition)
    definition.signature.name = f"{_SUM}_{uuid.uuid4().hex}"
    return definition


def _add_argument(definition: Any) -> str:
    definition.signature.input_arg.add(name=_SUM, type=_INT64)
    if "_input_shapes" in definition.attr:
        definition.attr["_input_shapes"].list.shape.add()
    return _SUM


def _add_output(node: Any, types: str) -> str:
    node.attr[types].list.type.append(_INT64)
    node.ClearField("experimental_type")
    for shapes in {"output_shapes", "_output_shapes"} & set(node.attr):
        node.attr[shapes].list.shape.add()
    return f"{node.name}:output:{len(node.attr[types].list.type) - 1}"


def _add_node(definition: Any, op: str, inputs: list[str], device: str = "", **attributes: dict[str, Any]) -> str:
    values = {key: tf.compat.v1.AttrValue(**value) for key, value in attributes.items()}
    name = f"{_SUM}/{len(definition.node_def)}"
    return definition.node_def.add(name=name, op=op, input=inputs, device=device, attr=values).name


def _zero(definition: Any) -> str:
    zero = tf.make_tensor_proto(0, tf.int64)
    return _add_node(definition, "Const", [], dtype={"type": _INT64}, value={"tensor": zero}) + ":output:0"


def _add_cost(definition: Any, cost: Cost, device: str) -> str:
    shapes = [
        _add_node(definition, "Shape", [each.tensor], device, T={"type": each.dtype}, out_type={"type": _INT64})
        for each in cost.axes
    ]
    formula = _formula(cost.factor, tuple((each.begin, each.end) for each in cost.axes))
    call = _add_node(
        definition,
        "PartitionedCall",
        [f"{each}:output:0" for each in shapes],
        f={"func": {"name": formula.function_def.signature.name}},
        Tin={"list": {"type": [_INT64] * len(shapes)}},
        Tout={"list": {"type": [_INT64]}},
    )
    return f"{call}:output:0"


@functools.cache
def _formula(factor: int, spans: tuple[tuple[int, int | None], ...]) -> Any:
    def flops(*shapes: tf.Tensor) -> tf.Tensor:
        sizes = [shape[begin:end] for shape, (begin, end) in zip(shapes, spans, strict=True)]
        return factor * tf.reduce_prod(tf.concat(sizes, 0))

    return tf.function(flops, autograph=False).get_concrete_function(*[tf.TensorSpec([None], tf.int64)] * len(spans))
