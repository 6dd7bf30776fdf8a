"""Which ops of a step on several replicas XLA compiles together.

XLA takes one device, so the graph is cut wherever a value crosses to another. Each op runs as late as it can. That
puts a forward pass in one stage with its backward pass, before the all-reduce, and the update in one after it.
"""

import graphlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from stepkit.compat.in_tensorflow import tf_rewriting
from stepkit.step.state.inventory import replica_parts

_SHAPED_BY_VALUES = ("Unique", "UniqueV2", "Where")

_Needs = dict[tf.Operation, list[tf.Operation]]


class Stage(NamedTuple):
    device: str | None  # None for the ops between the compiled stages.
    ops: list[tf.Operation]  # Each after those that it needs.


def stages_of(function: Any, devices: list[str]) -> list[Stage]:
    """In an order in which they can run. Constants are in none, so that each stage can have its own."""
    needs = _needs_with_partners(function.graph)
    ops = _in_order(function.graph, needs)
    homes = dict(_homes(function, ops, set(map(device_name, devices))))
    depths = {op: 0 if homes[op] else -1 for op in ops}  # From the end: even if compiled, and odd if not.
    for op in reversed(ops):
        for needed in filter(depths.__contains__, needs[op]):
            gap = 0 if homes[needed] == homes[op] else 2 if homes[needed] and homes[op] else 1
            depths[needed] = max(depths[needed], depths[op] + gap)
    stages: dict[tuple[int, str], Stage] = {}
    for op in ops:
        stages.setdefault((-depths[op], homes[op] or ""), Stage(homes[op], [])).ops.append(op)
    return [stages[key] for key in sorted(stages)]


def device_name(name: str) -> str:
    """Without the job and the task, which an op may leave out."""
    spec = tf.DeviceSpec.from_string(name)
    return f"/device:{spec.device_type}:{spec.device_index}"


def is_collective(op: tf.Operation) -> bool:
    """Or holds one, as the branches do that gather a sparse gradient. A loop cannot."""
    inner = (each for graph in tf_rewriting.graphs_of(op).values() for each in graph.get_operations())
    return op.type.startswith(("Collective", "Nccl")) or any(map(is_collective, inner))


def ops_of(graph: Any) -> list[tf.Operation]:
    """Each after those that it needs, without the graph's arguments and constants."""
    return _in_order(graph, {op: _needs(op) for op in graph.get_operations()})


def _in_order(graph: Any, needs: _Needs) -> list[tf.Operation]:
    given = {each.op for each in graph.inputs}
    return [op for op in graphlib.TopologicalSorter(needs).static_order() if op not in given and op.type != "Const"]


def _needs_with_partners(graph: Any) -> _Needs:
    """A collective op also waits for what its partners on the other devices need, though no edge says so."""
    needs = {op: _needs(op) for op in graph.get_operations()}
    by_device: dict[str, list[tf.Operation]] = {}
    for op in (each for each in needs if each.device and is_collective(each)):
        by_device.setdefault(device_name(op.device), []).append(op)
    for partners in zip(*by_device.values(), strict=False):
        needs |= dict.fromkeys(partners, [each for op in partners for each in needs[op]])  # noqa: RUF024
    return needs


def _needs(op: tf.Operation) -> list[tf.Operation]:
    return [*(each.op for each in op.inputs), *op.control_inputs]


def _homes(function: Any, ops: list[tf.Operation], devices: set[str]) -> Iterator[tuple[tf.Operation, str | None]]:
    """The device that compiles each. It takes no other resources than its own variables."""
    places = {id(part.handle): part.device for each in function.variables for part in replica_parts(each)}
    captures = function.graph.captures
    held = {inner.ref(): device_name(places[id(outer)]) for outer, inner in captures if id(outer) in places}
    varying: set[Any] = set()  # XLA would compile a stage anew for each shape of these, or each size that they hold.
    for op in ops:
        device = device_name(op.device)
        resources = [each for each in op.inputs if each.dtype == tf.resource]
        varies = op.type in _SHAPED_BY_VALUES or any(each.ref() in varying for each in op.inputs)
        if varies:
            varying.update(
                each.ref() for each in op.outputs if each.dtype.is_integer or not each.shape.is_fully_defined()
            )
        is_local = device in devices and all(held.get(each.ref()) == device for each in resources)
        if is_local:
            held.update({each.ref(): device for each in op.outputs if each.dtype == tf.resource})
        yield op, device if is_local and not varies and not is_collective(op) else None
