"""The `xla` plan: the loop of the graph plan, around a step that XLA has compiled."""

import functools
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger
from stepkit.base.process.memory import release_freed_memory
from stepkit.compat.in_tensorflow import tf_runtime
from stepkit.compat.versions import trying_speed_up
from stepkit.data.batches import DeviceFeed, as_tensors
from stepkit.data.stream import Stream
from stepkit.plans.graph import Feed, GraphPlan
from stepkit.plans.loops import Loop
from stepkit.plans.tracing.task import Task
from stepkit.plans.tracing.traced import TracedStep
from stepkit.plans.xla.compiled_shapes import CompiledShapes, may_vary
from stepkit.plans.xla.guard import Guard, checked_ops
from stepkit.plans.xla.inline import can_run_inline, inline

_DRAW = re.compile("Rng|Stateless(?!If|While|Case)")


class CannotCompile(StepkitError):
    def __init__(self, plan: str, reason: str) -> None:
        super().__init__(f"The plan {plan} cannot run this step: {reason}. Set plan to graph or auto.")
        self.reason = reason


class _HidesErrors(CannotCompile):
    """Not refused, even where the plan was asked for: the step runs, only slower."""


class XlaPlan(GraphPlan):
    name = "xla"

    def __init__(self, task: Task, stream: Stream) -> None:
        super().__init__(task, stream)
        self.may_fall_back = False  # To the graph plan, for a later trace that does not compile.
        self.has_checked = False  # A batch has run uncompiled.
        self._compiled: dict[TracedStep, TracedStep | None] = {}  # What XLA runs in its place, if anything.
        self._guard: Guard | None = None
        self._shapes: CompiledShapes | None = None

    def forget(self) -> None:
        super().forget()
        self._compiled.clear()

    def _require_compilable(self, traced: TracedStep) -> None:
        """As far as that shows without compiling."""
        setup = self.task.setup
        unfit = (key for key, layer in setup.inventory.layers.items() if not layer.supports_jit)
        on_gpu = any("GPU" in each.device for each in traced.variables.values())
        narrow = (each.name for each in traced.variables.values() if on_gpu and each.dtype == tf.int32)
        if self.task.gets_own_rows and setup.coordinator.size > 1:
            raise CannotCompile(self.name, "each worker loads its own rows, so they would not compile in step")
        if (layer := max(unfit, key=lambda key: len(key.path), default=None)) is not None:
            raise CannotCompile(self.name, f"Keras says that {layer} does not support XLA")
        if name := next(narrow, None):
            raise CannotCompile(self.name, f"on a GPU, XLA takes no int32 variable such as {name}; make it int64")

    def _run_some(self, limit: int) -> int:
        with self._loading():
            spec = self.stream.current.spec()
        traced = self._traced_for(spec)
        with self._on_its_device():
            if traced not in self._compiled:
                self._background.wait()
                self._rehearse(traced)
                self.traces += 1
            with self._loading():
                feed = self._feed(traced, limit)
            return self._run(feed, limit)

    @contextmanager
    def _around_a_call(self) -> Iterator[None]:
        counting = nullcontext() if self._shapes is None else self._shapes.adding_to(self.specs.compiled_shapes)
        with self._on_its_device(), counting:
            yield
        if self._guard is not None:
            self._guard.raise_fault()

    def _on_its_device(self) -> AbstractContextManager[None]:
        """A compiled function runs on the default device, wherever its variables are."""
        strategy = self.task.setup.strategy
        is_placed = tf_runtime.is_default_strategy(strategy) or strategy.num_replicas_in_sync > 1
        return nullcontext() if is_placed else tf.device(strategy.extended.worker_devices[0])

    def _feed(self, traced: TracedStep, limit: int) -> Feed:
        return self.stream.current.feed(limit)

    def _loop_of(self, traced: TracedStep, feed: Feed) -> Loop:
        if (compiled := self._compiled[traced]) is None:
            return super()._loop_of(traced, feed)
        setup, around = self.task.setup, functools.partial(self.loop_makers[type(feed)], traced.spec)
        if isinstance(feed, DeviceFeed):
            return around(compiled.step)
        step = compiled.compiled_step
        if setup.rewrites and may_vary(traced.spec, self.stream.current):
            self._shapes = self._shapes or CompiledShapes()
            return around(self._shapes.choosing(step, traced.uncompiled_step))
        if can_run_inline(setup.strategy, compiled.variables.values()):
            return inline(lambda: around(step))
        return around(step)

    def _guarded(self, traced: TracedStep) -> TracedStep:
        """The step with the checks that XLA would drop. Most need none, and so no second trace."""
        with trying_speed_up("XLA"):
            return self._with_checks(traced)
        raise _HidesErrors(self.name, "stepkit cannot compile its checks into the step")

    def _with_checks(self, traced: TracedStep) -> TracedStep:
        checked = [each for function in traced.functions for each in checked_ops(function.graph)]
        if hidden := next((op.type for op, is_reachable in checked if not is_reachable), None):
            raise _HidesErrors(self.name, f"XLA would hide errors of {hidden} in a tf.function; drop that decorator")
        if not checked:
            return traced
        is_split = (strategy := self.task.setup.strategy).num_replicas_in_sync > 1
        self._guard = self._guard or (Guard(strategy.extended.worker_devices) if is_split else Guard())
        return self._trace(traced.spec, self._guard)

    def _rehearse(self, traced: TracedStep) -> None:
        """Runs the next batch and undoes it: first uncompiled, which tells the line of an error."""
        call = self._call(traced, 1)
        arguments = (as_tensors(self.stream.current.peek()), call.start, call.phases, tf.constant(0), call.totals)
        with ExitStack() as at_its_end, self._falling_back(traced):
            self._require_compilable(traced)
            undo = at_its_end.callback(traced.snapshot())
            if not self.has_checked:
                tf.function(traced.uncompiled_step, autograph=False)(*arguments).numpy()
                self.has_checked = True
                undo()
            self._compiled[traced] = compiled = self._guarded(traced)
            release_freed_memory()
            with self._explaining():
                self._compile(compiled, arguments)

    @contextmanager
    def _falling_back(self, traced: TracedStep) -> Iterator[None]:
        try:
            yield
        except CannotCompile as error:
            if not (self.may_fall_back or isinstance(error, _HidesErrors)):
                raise
            if self.task.is_training:
                logger.info(f"From step {self.done + 1:,}, some steps run uncompiled: {error.reason}.")
            self._compiled[traced] = None

    def _compile(self, traced: TracedStep, arguments: tuple[object, ...]) -> None:
        traced.compile_alone(*arguments)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Around what each worker compiles alone. They go on, or give up, together."""
        coordinator, reason = self.task.setup.coordinator, None
        try:
            yield
        except tf.errors.OpError as error:
            if isinstance(error, tf.errors.ResourceExhaustedError) and coordinator.size == 1:
                raise
            reason = _reason(error.message)
        if reason := coordinator.first("compiling", reason):
            raise CannotCompile(self.name, reason)


class XlaEvaluation(XlaPlan):
    """For a run that trains compiled. What XLA cannot take, or would give other draws, stays uncompiled."""

    def __init__(self, uncompiled: GraphPlan) -> None:
        super().__init__(uncompiled.task, uncompiled.stream)
        self.share_traces_of(uncompiled)
        self.may_fall_back = True

    def _require_compilable(self, traced: TracedStep) -> None:
        if traced.effects() or any(_DRAW.match(op) for op in traced.op_types):
            raise CannotCompile(self.name, "it would not give what `evaluate` gives")
        super()._require_compilable(traced)


def _reason(message: str) -> str:
    if unsupported := re.search(r"unsupported operations .*? on XLA_\w+: (\w+)", message, re.DOTALL):
        return f"XLA has no {unsupported[1]} op"
    return f"XLA says '{next(filter(str.strip, message.splitlines()), '').strip()[:200]}'"
