"""The `graph` plan: each variant of the step is traced once, and a loop in the graph runs many steps a call."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorflow as tf

from stepkit.compat.global_rng import derive_seed
from stepkit.data.batches import DeviceFeed, StackedFeed, staged
from stepkit.data.passes import Ahead, IteratorFeed
from stepkit.data.stream import Stream
from stepkit.distribute.devices import first_gpu
from stepkit.plans.loops import LOOPS, Call, Loop
from stepkit.plans.plan import Plan
from stepkit.plans.tracing.audit import audit, watching_python_draws
from stepkit.plans.tracing.task import Task
from stepkit.plans.tracing.traced import TracedStep
from stepkit.plans.xla.guard import Guard

Feed = StackedFeed | DeviceFeed | IteratorFeed

_LEAST_LOADING_SECONDS = 0.02  # For one feed, so that the cost of its call is shared by enough batches.


class GraphPlan(Plan):
    name = "graph"
    loop_makers = LOOPS

    def __init__(self, task: Task, stream: Stream) -> None:
        super().__init__(task, stream)
        self._traced: dict[int, TracedStep] = {}
        self._loops: dict[tuple[TracedStep, type], Loop] = {}
        self._quiet_steps: dict[TracedStep, float] = {}  # Run in a row with no draw from Python's generators.
        self._feeds_from_host = False
        self._gpu = first_gpu(task.setup.strategy)

    def build(self, *, thoroughly: bool = False) -> None:
        if not self._traced:
            self.first_trace()

    def first_trace(self) -> TracedStep:
        return self._traced_for(self.specs.known[0] if self.specs.known else self.stream.current.spec())

    def forget(self) -> None:
        super().forget()
        self._traced.clear()
        self._loops.clear()
        self._quiet_steps.clear()

    def share_traces_of(self, other: "GraphPlan") -> None:
        self.specs, self._traced = other.specs, other._traced

    def _run_some(self, limit: int) -> int:
        with self._loading():
            feed = self.stream.current.feed(limit)
        return self._run(feed, limit)

    def _run(self, feed: Feed, limit: int) -> int:
        traced, sums = self._traced_for(feed.spec), self.task.sums
        if (key := (traced, type(feed))) not in self._loops:
            self._background.wait()
            self._loops[key] = self._loop_of(traced, feed)
            self.traces += 1
        loop, call = self._loops[key], self._call(traced, limit if isinstance(feed, IteratorFeed) else feed.steps)

        def run(feed: Feed) -> int:
            with self._around_a_call():
                steps, sums.totals = loop(feed, call._replace(totals=sums.totals))
            return steps

        self._feeds_from_host = isinstance(feed, StackedFeed)
        if isinstance(feed, StackedFeed) and self._overlaps(traced, feed):
            ready = staged(feed, self._gpu)
            if self.stream.reading.prefetch is not None:
                self._background.wait()  # A feed that waits for its turn would count against the limit.
            self._background.submit(lambda: run(ready), feed.steps, feed.size)
            return feed.steps
        self._background.wait()
        steps = self._watched(traced, lambda: run(feed)) if traced.calls_python else run(feed)
        self.waited += feed.waited if isinstance(feed, IteratorFeed) else 0
        return steps

    def _overlaps(self, traced: TracedStep, feed: StackedFeed) -> bool:
        """A step that calls Python must first show, in each variant, that it leaves the global generators alone."""
        is_quiet = not traced.calls_python or self._quiet_steps.get(traced, 0) >= max(traced.periods, default=1)
        has_loading = self.stream.current.gains_from_overlap(self.horizon - self.done - feed.steps)
        return is_quiet and has_loading and self.stream.reading.prefetch != 0

    def _watched(self, traced: TracedStep, run: Callable[[], int]) -> int:
        with watching_python_draws(self.task) as draws:
            steps = run()
        self._quiet_steps[traced] = -math.inf if draws.used() else self._quiet_steps.get(traced, 0) + steps
        return steps

    def _load_ahead(self, left: int, n: int) -> None:
        """Within a call, what is loaded is soon handed on. After its last feed, the time goes into a reserve."""
        if self._feeds_from_host and (prefetch := self.stream.reading.prefetch) != 0:
            until = time.perf_counter() + _LEAST_LOADING_SECONDS

            def seconds_left() -> float:
                return max(until - time.perf_counter(), 0.0 if left else self._background.seconds_left())

            most = min(2 * n, prefetch or 2 * n, self.horizon - self.done)
            self.stream.current.load_ahead(Ahead(left or n, most, seconds_left))

    def _around_a_call(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _loop_of(self, traced: TracedStep, feed: Feed) -> Loop:
        return self.loop_makers[type(feed)](traced.spec, traced.uncompiled_step)

    def _call(self, traced: TracedStep, limit: int) -> Call:
        phases = tf.constant(traced.phases_at(self.done), tf.int32)
        return Call(tf.constant(self.done, tf.int64), phases, tf.constant(limit), self.task.sums.totals)

    def _traced_for(self, spec: Any) -> TracedStep:
        index = self.specs.index_for(spec)
        if index not in self._traced:
            if not self._traced:
                self.task.counters.start_anew()
            with self.task.lookout.tracing(), self.task.counters.watching():
                self._traced[index] = self._trace(self.specs.known[index])
            audit(self.task, self._traced[index])
        return self._traced[index]

    def _trace(self, spec: Any, guard: Guard | None = None) -> TracedStep:
        self._background.wait()
        with self.task.building_randomness(self.done):
            # With one seed for all traces, the raw random ops of each would repeat those of the first.
            return TracedStep(self.task, spec, derive_seed(self.task.setup.seed, self.task.name, self.done), guard)
