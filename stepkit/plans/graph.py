"""The `graph` plan: each variant of the step is traced once, and a loop in the graph runs many steps a call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from stepkit.data.batches import Block
from stepkit.data.passes import Pipe
from stepkit.data.specs import with_few_rows_open
from stepkit.data.stream import Stream
from stepkit.plans import loops
from stepkit.plans.audit import audit
from stepkit.plans.plan import Plan
from stepkit.plans.task import Task
from stepkit.plans.variants import Answer, Fork, explore, leaves, periods
from stepkit.step.building import building_outside_the_graph
from stepkit.step.randomness import OwnRandomness


@dataclass(frozen=True)
class _Variant:
    function: Any  # From a batch to the pairs that it adds to the sums.
    rows: list[int]


class TracedStep:
    """The step for batches of one spec. Tracing creates its variables, and runs nothing."""

    def __init__(self, task: Task, spec: Any) -> None:
        self._task = task
        # TensorFlow's optimiser fills the screen with warnings about a share that it knows to be empty.
        self._spec = with_few_rows_open(spec, task.setup.strategy.num_replicas_in_sync)
        task.setup.inventory.refresh()
        self._tree = explore(self._trace)
        task.setup.inventory.refresh()
        functions = [variant.function for variant in leaves(self._tree)]
        self._used = {id(variable) for function in functions for variable in function.variables}
        audit(task, functions)
        self._loops: dict[type, Callable[..., Any]] = {}

    @property
    def has_run(self) -> bool:
        return bool(self._loops)

    def run(self, feed: Block | Pipe, start: int, limit: int) -> int:
        sums = self._task.sums
        if isinstance(feed, Block):
            if Block not in self._loops:
                self._loops[Block] = loops.over_block(self._spec, self._step_from)
            sums.totals = self._loops[Block](feed, start, sums.totals)
            return feed.steps
        if Pipe not in self._loops:
            self._loops[Pipe] = loops.over_pipe(self._spec, self._step_from)
        steps, sums.totals = self._loops[Pipe](feed, start, limit, sums.totals)
        return steps

    def _trace(self, answer: Answer) -> _Variant:
        rows: list[int] = []

        def one_step(batch: Any) -> tf.Tensor:
            with building_outside_the_graph(self._task.setup.inventory):
                rows[:], pairs = self._task.run(batch, answer)
            return pairs

        return _Variant(tf.function(one_step, autograph=False).get_concrete_function(self._spec), rows)

    def _step_from(self, start: tf.Tensor) -> loops.Step:
        # A GPU reads a branch's predicate on the host, where int32 lives and int64 does not.
        phases = {period: tf.cast(start % period, tf.int32) for period in sorted(periods(self._tree))}

        def branch(tree: Fork[_Variant] | _Variant, batch: Any, index: tf.Tensor, totals: tf.Tensor) -> tf.Tensor:
            if isinstance(tree, _Variant):
                return self._task.sums.added(totals, tree.rows, tree.function(batch))
            return tf.cond(
                tf.equal(index % tree.period, tree.period - 1 - phases[tree.period]),
                lambda: branch(tree.when_due, batch, index, totals),
                lambda: branch(tree.otherwise, batch, index, totals),
            )

        def step(batch: Any, index: tf.Tensor, totals: tf.Tensor) -> tf.Tensor:
            self._task.reseed(start + tf.cast(index, tf.int64), self._used)
            totals = branch(self._tree, batch, index, totals)
            self._task.count_step()
            return totals

        return step


class GraphPlan(Plan):
    def __init__(self, task: Task, stream: Stream) -> None:
        super().__init__(task, stream)
        self._traced: dict[int, TracedStep] = {}

    def build(self, *, thoroughly: bool = False) -> None:
        if not self._traced:
            self._traced_for(self.specs.known[0] if self.specs.known else self.stream.current.spec())

    def forget(self) -> None:
        super().forget()
        self._traced.clear()

    def _run_some(self, limit: int) -> int:
        feed = self.stream.current.feed(limit)
        traced = self._traced_for(feed.spec)
        self.traces += not traced.has_run
        return traced.run(feed, self.done, limit)

    def _traced_for(self, spec: Any) -> TracedStep:
        index = self.specs.index_for(spec)
        if index not in self._traced:
            # With one seed for all traces, the raw random ops of each would repeat those of the first.
            with OwnRandomness(self.task.setup.seed, self.task.name, self.done):
                self._traced[index] = TracedStep(self.task, self.specs.known[index])
        return self._traced[index]
