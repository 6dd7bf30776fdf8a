"""Python values that tracing freezes. A second trace shows them: it draws or counts again."""

import hashlib
import numbers
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from stepkit.base.errors import some_of
from stepkit.checking.findings import Finding, fault
from stepkit.plans.graph import GraphPlan
from stepkit.plans.tracing.traced import TracedStep
from stepkit.step.python_draws import PythonDraws
from stepkit.step.state.settings import Settings

_ONCE = "Python runs only while the step is traced, so every step gets the same value."
_DRAW = "Draw from self.rng, or from a tf.random.Generator kept on the step."


class _Retrace(NamedTuple):
    graph: Counter[Any]
    attributes: list[str]  # That it has changed.
    generators: list[str]  # That it has drawn from.


def frozen_values(plan: GraphPlan) -> Iterator[Finding]:
    graph, again = contents_of(plan.first_trace()), _retrace(plan)
    if again.graph != graph or again.attributes or again.generators:  # The first trace may have built something.
        graph, again = again.graph, _retrace(plan)
    where = plan.task.title
    if again.generators:
        yield fault("frozen", f"{where} draws from {some_of(again.generators)}. {_ONCE} {_DRAW}")
    if again.attributes:
        yield fault(
            "frozen",
            f"{where} changes the Python attribute {some_of(again.attributes)}. {_ONCE} Make it a tf.Variable, or "
            "use self.iteration and self.every(k).",
        )
    if again.graph != graph and not (again.generators or again.attributes):
        yield fault(
            "frozen",
            f"{where} takes a value from Python that changes, such as a global counter, the clock or a NumPy "
            f"generator's draw: two traces differ in their {some_of(op for op, _ in _unlike(graph, again.graph))} "
            f"ops. {_ONCE} Count with self.iteration. {_DRAW}",
        )


def contents_of(traced: TracedStep) -> Counter[Any]:
    """Its ops and constants, without the names that differ from trace to trace."""
    return Counter((node.op, _digest(node)) for node in traced.nodes())


def _unlike(first: Counter[Any], second: Counter[Any]) -> Counter[Any]:
    return (first - second) + (second - first)


def _digest(node: Any) -> bytes:
    is_number = node.op == "Const" and node.attr["dtype"].type != tf.string.as_datatype_enum
    return hashlib.sha256(node.attr["value"].tensor.SerializeToString()).digest() if is_number else b""


def _retrace(plan: GraphPlan) -> _Retrace:
    step = plan.task.record.step
    settings, draws = Settings(step), PythonDraws(step)
    graph = contents_of(TracedStep(plan.task, plan.first_trace().spec))
    changes = Settings(step).changed_since(settings)
    return _Retrace(
        graph,
        [name for name, value in changes.items() if isinstance(value, numbers.Number | np.ndarray)],
        draws.used(),
    )
