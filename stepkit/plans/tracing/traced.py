"""The step as graphs: one for each variant that `every` leads to, and the branches between them."""

import collections
import functools
import re
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from stepkit.compat.in_tensorflow.tf_graphs import branching, is_stateful, nodes_in
from stepkit.compat.in_tensorflow.tf_order import in_traced_order
from stepkit.data.specs import with_few_rows_open
from stepkit.distribute.devices import first_gpu
from stepkit.optimize.shortcuts.kernels import let_leaky_relus_fuse
from stepkit.optimize.shortcuts.shared_backward import share_backward_passes
from stepkit.plans.loops import CALL_SPEC, Step
from stepkit.plans.rewrites.cpu_products import with_fast_products
from stepkit.plans.rewrites.per_device import PerDevice
from stepkit.plans.tracing.snapshots import snapshot_on_disk
from stepkit.plans.tracing.task import Task
from stepkit.plans.variants import Answer, Fork, explore, leaves, periods
from stepkit.plans.xla.guard import Guard
from stepkit.step.building import building_outside_the_graph

_UNDOABLE_OP = re.compile(
    "(Assign|Read).*VariableOp|Var.*|Resource.*|Rng.*|Stateful.*|If|Case|While|Collective.*|Nccl.*"
)


@dataclass(frozen=True)
class _Variant:
    function: Any  # From a batch to the pairs that it adds to the sums.
    rows: list[int]


class TracedStep:
    """The step for batches of one spec. Tracing creates its variables, and runs nothing."""

    def __init__(self, task: Task, spec: Any, op_seed: int = 0, guard: Guard | None = None) -> None:
        self._task, began = task, time.perf_counter()
        # TensorFlow's optimiser fills the screen with warnings about a share that it knows to be empty.
        self.spec = with_few_rows_open(spec, task.setup.strategy.num_replicas_in_sync)
        self._op_seed, self._guard = op_seed, guard
        self._per_device = functools.cache(lambda function: PerDevice(function, task.setup.strategy))
        self._tree = self._explore()
        self.periods = sorted(periods(self._tree))
        self.functions = [variant.function for variant in leaves(self._tree)]
        self.variables = {id(variable): variable for function in self.functions for variable in function.variables}
        self.op_counts = collections.Counter(node.op for node in self.nodes())
        self.op_types = set(self.op_counts)
        self.calls_python = not self.op_types.isdisjoint({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
        self.seconds = time.perf_counter() - began

    @functools.cached_property
    def compiled_step(self) -> Step:
        """For one signature, so that a rehearsal and the loop share what XLA makes of it."""
        if self._task.setup.strategy.num_replicas_in_sync > 1:
            return functools.partial(self.step_through, self._per_device)
        function = tf.function(self.step, autograph=False, jit_compile=True)
        return function.get_concrete_function(self.spec, *CALL_SPEC)

    def compile_alone(self, batch: Any, *call: tf.Tensor) -> None:
        """By one step that meets no other worker, so that a failure cannot break the collective ops. Undo it."""
        step = self.compiled_step
        if self._task.setup.strategy.num_replicas_in_sync > 1:
            step = functools.partial(self.step_through, lambda each: self._per_device(each).alone)
        # From a graph, as in the loop. XLA's cache tells that from an eager call, and would compile twice.
        in_a_graph = tf.function(lambda *given: step(*given), autograph=False)
        in_a_graph.get_concrete_function(self.spec, *CALL_SPEC)(batch, *call).numpy()

    @functools.cached_property
    def uncompiled_step(self) -> Step:
        return functools.partial(self.step_through, functools.cache(self.uncompiled))

    def uncompiled(self, function: Any) -> Any:
        """The fastest form of a variant without XLA."""
        setup = self._task.setup
        is_rewritten = setup.rewrites and setup.fused_kernels and first_gpu(setup.strategy) is None
        return with_fast_products(function) if is_rewritten else in_traced_order(function)

    def nodes(self) -> Iterator[Any]:
        """Of every variant, and of the functions that it calls."""
        return (node for function in self.functions for node in nodes_in(function.graph))

    def snapshot(self) -> Callable[[], None]:
        """A function that undoes steps, in variables that the step does not hold too."""
        inventory = self._task.setup.inventory
        variables = [*inventory.distinct_variables(), *self.variables.values()]
        return snapshot_on_disk(variables, inventory.tables.values())

    def effects(self) -> set[str]:
        """The ops that no snapshot undoes, and that XLA may drop."""
        return {op for op in self.op_types if is_stateful(op) and not _UNDOABLE_OP.fullmatch(op)}

    def phases_at(self, start: int) -> list[int]:
        """For each period, the index of the first step in a call that is due."""
        return [period - 1 - start % period for period in self.periods]

    def step(self, batch: Any, start: tf.Tensor, phases: tf.Tensor, index: tf.Tensor, totals: tf.Tensor) -> tf.Tensor:
        """Step `index` of a call, in a graph, as it was traced."""
        return self.step_through(lambda function: function, batch, start, phases, index, totals)

    def step_through(self, rewrite: Callable[[Any], Any], batch: Any, *call: tf.Tensor) -> tf.Tensor:
        """With `rewrite(function)` for each variant. A GPU reads predicates on the host, where only int32 lives."""
        start, phases, index, totals = call

        def branch(tree: Fork[_Variant] | _Variant) -> tf.Tensor:
            if isinstance(tree, _Variant):
                return self._task.sums.added(totals, tree.rows, rewrite(tree.function)(batch))
            is_due = tf.equal(index % tree.period, phases[self.periods.index(tree.period)])
            return branching(is_due, lambda: branch(tree.when_due), lambda: branch(tree.otherwise))

        self._task.reseed(start + tf.cast(index, tf.int64), self.variables)
        after = branch(self._tree)
        self._task.count_step()
        return after

    def _explore(self) -> Fork[_Variant] | _Variant:
        inventory = self._task.setup.inventory
        inventory.refresh()
        known, tree = len(inventory.variables), explore(self._trace)
        inventory.refresh()
        # A recomputed pass can rewind only the state that was there before it.
        if self._task.recomputes and len(inventory.variables) > known:
            return explore(self._trace)
        return tree

    def _trace(self, answer: Answer) -> _Variant:
        rows: list[int] = []

        def one_step(batch: Any) -> tf.Tensor:
            tf.compat.v1.get_default_graph().seed = self._op_seed
            guarding = nullcontext() if self._guard is None else self._guard.checking()
            with building_outside_the_graph(self._task.setup.inventory), guarding:
                rows[:], pairs = self._task.run(batch, answer)
            let_leaky_relus_fuse(tf.compat.v1.get_default_graph())
            if self._task.setup.rewrites:
                share_backward_passes(tf.compat.v1.get_default_graph())
            return pairs

        return _Variant(tf.function(one_step, autograph=False).get_concrete_function(self.spec), rows)
