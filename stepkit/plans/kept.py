"""Traces that outlast one call of `evaluate` or `predict`, and the plan that runs them."""

from collections.abc import Callable
from typing import Any, TypeVar

from stepkit.data.stream import Stream
from stepkit.plans.graph import GraphPlan
from stepkit.plans.tracing.audit import STATEFUL_RANDOM_OP
from stepkit.plans.tracing.task import Task
from stepkit.plans.tracing.traced import TracedStep
from stepkit.plans.xla.guard import Guard

Trace = TypeVar("Trace")

_MOST_SHAPES = 32  # Then they are dropped, so that data of ever new shapes cannot fill the memory.


class Traces:
    """Found by their spec. Which spec a batch gets is decided anew in each call, as it would be in the first."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.loops: dict[Any, Any] = {}
        self._by_spec: dict[tuple[str, bool], Any] = {}
        self.can_repeat = True  # Not if a stateful op would go on from where it stopped, or Python drew in a trace.

    def __len__(self) -> int:
        return len(self._by_spec)

    @property
    def is_worth_keeping(self) -> bool:
        return self.can_repeat and len(self) <= _MOST_SHAPES

    def of(self, spec: Any, trace: Callable[[], Trace]) -> Trace:
        key = (repr(spec), self.task.gets_own_rows)  # As text, since a named tuple equals a plain one.
        if key not in self._by_spec:
            self._by_spec[key] = trace()
        return self._by_spec[key]


class KeptPlan(GraphPlan):
    def __init__(self, traces: Traces, stream: Stream) -> None:
        super().__init__(traces.task, stream)
        self._kept, self._loops = traces, traces.loops

    def _trace(self, spec: Any, guard: Guard | None = None) -> TracedStep:
        trace = super()._trace
        traced = self._kept.of(spec, lambda: trace(spec, guard))
        self._kept.can_repeat &= not any(map(STATEFUL_RANDOM_OP.fullmatch, traced.op_types))
        return traced
