"""A traced function with all that it calls, in which a value can be followed back through calls, branches and loops."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from stepkit.compat.in_tensorflow.tf_graphs import is_stateful

CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase"}
LOOPS = {"While", "StatelessWhile"}
_SHAPES = {"Shape", "ShapeN", "Size", "Rank", "VariableShape", "TensorListLength"}


class Value(NamedTuple):
    """An argument as `x`, an op's output as `op:output:0`, or as `^op` the mere fact that the op has run."""

    scope: "Scope"
    name: str

    @property
    def node(self) -> Any:
        """None for an argument."""
        return self.scope.nodes.get(self.name.removeprefix("^").partition(":")[0])


class Scope:
    """One call of a function. Another call of the same function may need other parts of it."""

    def __init__(self, definition: Any, library: Mapping[str, Any], caller: Value | None = None) -> None:
        self.definition, self.caller = definition, caller
        self.nodes = {node.name: node for node in definition.node_def}
        self.arguments = {each.name: index for index, each in enumerate(definition.signature.input_arg)}
        self.results = [Value(self, definition.ret[each.name]) for each in definition.signature.output_arg]
        self.effects = [Value(self, f"^{name}") for name in definition.control_ret.values()]
        self.callees = {
            name: [Scope(library[each.name], library, Value(self, f"^{name}")) for each in functions_of(node)]
            for name, node in self.nodes.items()
        }

    def all_nodes(self) -> Iterator[Any]:
        yield from self.nodes.values()
        yield from (node for callees in self.callees.values() for each in callees for node in each.all_nodes())


def scope_of(function: Any) -> Scope:
    library = function.graph.as_graph_def().library.function
    return Scope(function.function_def, {each.signature.name: each for each in library})


def functions_of(node: Any) -> list[Any]:
    """Its attributes that name a function. Of a loop, the body comes first and then the condition."""
    values = (node.attr[key] for key in sorted(node.attr))
    return [each for value in values for each in (value.func, *value.list.func) if each.name]


def running_ops(scope: Scope) -> set[tuple[Scope, str]]:
    """Those that a result or an effect needs. TensorFlow prunes the others, of which gradients leave many."""
    needed = _reached([*scope.results, *scope.effects], lambda value: (*_sources(value), *_prerequisites(value)))
    return {(each.scope, each.node.name) for each in needed if each.node is not None}


def is_decided_by_shapes(scope: Scope, node: Any) -> bool:
    """Whether a branch or a loop takes its course whatever the batch's values, the variables and the draws are."""

    def sources(value: Value) -> Iterable[Value]:
        op = "" if value.node is None else value.node.op
        return [] if op in _SHAPES else list(_sources(value))[: 1 if op.startswith("Collective") else None]

    return not any(map(_comes_from_outside, _reached(_deciders(scope, node), sources)))


def _comes_from_outside(value: Value) -> bool:
    if value.node is None:
        return value.scope.caller is None
    op = value.node.op
    return is_stateful(op) and op not in CALLS | BRANCHES | LOOPS | _SHAPES and not op.startswith("Collective")


def _reached(first: Iterable[Value], earlier: Callable[[Value], Iterable[Value]]) -> set[Value]:
    reached, waiting = set(), list(first)
    while waiting:
        if (value := waiting.pop()) not in reached:
            reached.add(value)
            waiting += earlier(value)
    return reached


def _sources(value: Value) -> Iterator[Value]:
    """What it is computed from."""
    scope, node = value.scope, value.node
    if node is None:
        yield from _passed_as(scope, scope.arguments[value.name.removeprefix("^")])
    elif node.op not in CALLS | BRANCHES | LOOPS:
        yield from (Value(scope, name) for name in node.input if not name.startswith("^"))
    else:
        yield from _deciders(scope, node)
        if not value.name.startswith("^"):
            index, callees = int(value.name.rpartition(":")[2]), scope.callees[node.name]
            yield from _passed_as(callees[0], index) if node.op in LOOPS else (each.results[index] for each in callees)


def _prerequisites(value: Value) -> Iterator[Value]:
    """What else runs if it does."""
    if (node := value.node) is not None:
        yield from (Value(value.scope, name) for name in node.input if name.startswith("^"))
        yield from (effect for callee in value.scope.callees[node.name] for effect in callee.effects)


def _passed_as(scope: Scope, index: int) -> Iterator[Value]:
    """What reaches that argument: in a loop, also from the turn before."""
    if scope.caller is not None and (node := scope.caller.node).op in CALLS | BRANCHES | LOOPS:
        yield Value(scope.caller.scope, node.input[index + (node.op in BRANCHES)])
        if node.op in LOOPS:
            yield scope.caller.scope.callees[node.name][0].results[index]


def _deciders(scope: Scope, node: Any) -> list[Value]:
    if node.op in LOOPS:
        return scope.callees[node.name][1].results
    return [Value(scope, node.input[0])] if node.op in BRANCHES else []
