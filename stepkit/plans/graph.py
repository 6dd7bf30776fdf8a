"""The `graph` plan: each variant of the step is traced once, and a loop in the graph runs many steps a call."""

from contextlib import nullcontext
from typing import Any

import tensorflow as tf

from stepkit.compat.global_rng import derive_seed
from stepkit.data.batches import DeviceFeed, StackedFeed
from stepkit.data.passes import IteratorFeed
from stepkit.data.stream import Stream
from stepkit.plans.audit import audit, watching_python_draws
from stepkit.plans.guard import Guard
from stepkit.plans.loops import LOOPS, Call, Loop, Step
from stepkit.plans.plan import Plan
from stepkit.plans.task import Task
from stepkit.plans.traced import TracedStep

Feed = StackedFeed | DeviceFeed | IteratorFeed


class GraphPlan(Plan):
    name = "graph"
    loop_makers = LOOPS

    def __init__(self, task: Task, stream: Stream) -> None:
        super().__init__(task, stream)
        self._traced: dict[int, TracedStep] = {}
        self._loops: dict[tuple[TracedStep, type], Loop] = {}

    def build(self, *, thoroughly: bool = False) -> None:
        if not self._traced:
            self.first_trace()

    def first_trace(self) -> TracedStep:
        return self._traced_for(self.specs.known[0] if self.specs.known else self.stream.current.spec())

    def forget(self) -> None:
        super().forget()
        self._traced.clear()
        self._loops.clear()

    def share_traces_of(self, other: "GraphPlan") -> None:
        self.specs, self._traced = other.specs, other._traced

    def _run_some(self, limit: int) -> int:
        return self._run(self.stream.current.feed(limit), limit)

    def _run(self, feed: Feed, limit: int) -> int:
        traced, sums = self._traced_for(feed.spec), self.task.sums
        if (key := (traced, type(feed))) not in self._loops:
            self._loops[key] = self.loop_makers[type(feed)](traced.spec, self._step_of(traced, feed))
            self.traces += 1
        with watching_python_draws(self.task) if traced.calls_python else nullcontext():
            steps, sums.totals = self._loops[key](feed, self._call(traced, limit))
        return steps

    def _step_of(self, traced: TracedStep, feed: Feed) -> Step:
        return traced.step

    def _call(self, traced: TracedStep, limit: int) -> Call:
        phases = tf.constant(traced.phases_at(self.done), tf.int32)
        return Call(tf.constant(self.done, tf.int64), phases, tf.constant(limit), self.task.sums.totals)

    def _traced_for(self, spec: Any) -> TracedStep:
        index = self.specs.index_for(spec)
        if index not in self._traced:
            self._traced[index] = self._trace(self.specs.known[index])
            audit(self.task, self._traced[index])
        return self._traced[index]

    def _trace(self, spec: Any, guard: Guard | None = None) -> TracedStep:
        with self.task.building_randomness(self.done):
            # With one seed for all traces, the raw random ops of each would repeat those of the first.
            return TracedStep(self.task, spec, derive_seed(self.task.setup.seed, self.task.name, self.done), guard)
