"""Settles what `micro_batches="auto"` stands for, by steps that are undone."""

import dataclasses
import math
import re
import socket

import tensorflow as tf

from stepkit.base.errors import listing
from stepkit.base.log import logger
from stepkit.compat.global_rng import IsolatedRng
from stepkit.data.batches import as_tensors, spec_of
from stepkit.distribute.devices import describe
from stepkit.distribute.replicas import local_replicas, row_count
from stepkit.driver.fitting import host_memory, search
from stepkit.optimize.micro_batches.splitting import Splitting
from stepkit.plans.graph import GraphPlan
from stepkit.plans.plan import Plan
from stepkit.plans.tracing.task import Setup, Task
from stepkit.plans.tracing.traced import TracedStep

_LASTING_OP = re.compile("PyFunc|EagerPyFunc|Iterator.*|Queue.*|Write.*")


def settle_micro_batches(plan: Plan) -> int | None:
    """For a step that is built and restored. A number that it has is kept, unless it may now be too small."""
    setup, splitting = plan.task.setup, plan.task.setup.splitting
    if not (splitting.asked_rows and isinstance(plan, GraphPlan)):
        return None
    devices, trained = describe(setup.strategy), _trained_parameters(setup)
    if splitting.devices != devices or splitting.trained < trained:
        count = _search(plan)
        if count != (splitting.count or 1):
            plan.forget()
        splitting.count, splitting.devices, splitting.trained = count, devices, trained
        plan.build()
    elif not splitting.is_told:
        logger.info(f"micro_batches='auto' is {splitting.count}, as before.")
    splitting.is_told = True
    return splitting.count


def _search(plan: GraphPlan) -> int:
    setup, trials = plan.task.setup, _Trials(plan)
    if lasting := set(filter(_LASTING_OP.fullmatch, plan.first_trace().effects())):
        logger.warning(f"Trials cannot undo the step's {listing(lasting)}. To avoid them, give micro_batches a number.")
    rows = max(setup.coordinator.gather("the rows of a share", trials.rows))
    count = (search.by_running_out if trials.memory is None else search.by_measuring)(rows, trials.run)
    where = "memory" if trials.memory is None else f"the {trials.memory.free / 1e9:.1f} GB that are free"
    if count is None:
        logger.warning(
            f"micro_batches='auto' is {rows}, and even single rows may not fit in {where}. Free some memory, set "
            "precision to mixed_bfloat16, or train a smaller model."
        )
        return rows
    logger.info(f"micro_batches='auto' is {count}: the fewest that fit in {where}. A resume keeps that number.")
    return count


class _Trials:
    """On the next batch, with a task of their own. All workers make the same ones."""

    def __init__(self, plan: GraphPlan) -> None:
        self._task, self._setup = plan.task, plan.task.setup
        self._batch = as_tensors(plan.stream.current.peek())
        replicas = local_replicas(self._setup.strategy)
        share = math.ceil(int(row_count(self._batch)) / (replicas.span if plan.task.gets_own_rows else replicas.count))
        self.rows: int = max(1, *(share if each is None else each for each in self._setup.splitting.asked_rows))
        host = socket.gethostname()
        neighbours = self._setup.coordinator.gather("the hosts", host).count(host)
        is_measured = describe(self._setup.strategy).startswith("cpu") and host_memory.is_measurable()
        self.memory = host_memory.HostMemory(neighbours) if is_measured else None

    def run(self, count: int) -> float | None:
        logger.info(f"Trying {count} micro-batch{'es' * (count > 1)}.")
        shares = self._setup.coordinator.gather("a trial of micro-batches", str(self._share_taken(count)))
        return None if "None" in shares else max(map(float, shares))

    def _share_taken(self, count: int) -> float | None:
        try:
            if self.memory is not None:
                return self.memory.share_taken_by(lambda: self._step(count))
            self._step(count)
        except tf.errors.ResourceExhaustedError:
            return math.inf
        except (tf.errors.InvalidArgumentError, ValueError):  # If it is not for the pieces' size, the run meets it too.
            return None
        return 0.0

    def _step(self, count: int) -> None:
        """Each of its variants."""
        splitting = Splitting(count)
        splitting.is_trial = True
        setup = dataclasses.replace(self._setup, splitting=splitting)
        task = Task(setup, self._task.name, self._task.record.train)
        task.gets_own_rows = self._task.gets_own_rows
        with IsolatedRng(setup.seed, "micro-batches"):
            traced = TracedStep(task, spec_of(self._batch))
            undo = traced.snapshot()
            try:
                for variant in traced.functions:
                    traced.uncompiled(variant)(self._batch).numpy()
            finally:
                undo()


def _trained_parameters(setup: Setup) -> int:
    inventory = setup.inventory
    weights = {id(each): each for key, each in inventory.variables.items() if key.owner.kind == "models"}
    return sum(each.shape.num_elements() or 0 for key, each in weights.items() if key not in inventory.frozen)
