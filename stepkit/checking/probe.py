"""A freshly built step that can be run on any batch, as at any point of its run."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from stepkit.base.options import Options
from stepkit.base.recipe import Recipe
from stepkit.checking.survey import Survey
from stepkit.data.batches import StackedFeed
from stepkit.data.stream import Stream
from stepkit.driver.running import open_job
from stepkit.driver.startup.start import start
from stepkit.driver.step_runner import StepRunner
from stepkit.plans.graph import GraphPlan
from stepkit.plans.loops import LOOPS, without_a_loop
from stepkit.plans.plan import Plan
from stepkit.step.state.inventory import Key, backing, replica_parts
from stepkit.step.state.walk import walk
from stepkit.training.resolving import resolve

_LATE_STEP = 100_000  # For a run that does not tell its length.


@dataclass(frozen=True)
class Subject:
    """A recipe, and what is known of its data."""

    recipe: Recipe
    data: Survey
    eval_data: Survey | None


class Probe:
    def __init__(self, runner: StepRunner, total_steps: int | None) -> None:
        self.runner = runner
        self.inventory = runner.inventory
        self.record = runner.record
        self.plans = cast(list[GraphPlan], runner.plans)
        for plan in self.plans:
            plan.loop_makers = LOOPS | {StackedFeed: without_a_loop}
        self.training = self.plans[0]
        self._late_step = total_steps or _LATE_STEP

    def enter(self, epoch: int) -> None:
        self.runner.start_epoch(epoch)
        self.runner.build()

    def run(self, batch: Any, at: int, plan: Plan | None = None) -> None:
        """One step, as if `at` had been done before it."""
        plan = plan or self.training
        self.set_counter(at)
        plan.stream, plan.done = Stream([batch], 0, for_training=True), at
        plan.task.reset()
        plan.advance(1)

    def set_counter(self, value: int) -> None:
        if self.record.iteration is not None:
            for part in replica_parts(backing(self.record.iteration)):
                part.assign(tf.cast(value, part.dtype))

    def moments(self) -> list[int]:
        """Steps at which each `every` is due and is not: early, and late for what a warm-up holds back."""
        periods = self.training.first_trace().periods
        cycle = math.lcm(*periods)
        late = max(1, self._late_step // cycle) * cycle - 1
        return sorted({0, *(period - 1 for period in periods), cycle - 1, late, max(0, late - bool(periods))})

    def weights_and_statistics(self) -> dict[Key, tf.Variable]:
        """Without the state that is meant to come and go: metrics, draws, and what a stateful RNN carries."""
        passing: list[Any] = []
        for _, part in walk(self.record.step):
            if isinstance(part, keras.random.SeedGenerator | tf.random.Generator):
                passing.append(part.state)
            elif isinstance(part, keras.layers.RNN):
                passing += tf.nest.flatten(part.states)
        excluded = {id(backing(each)) for each in passing}
        variables = self.inventory.variables.items()
        return {key: each for key, each in variables if key.owner.kind != "metrics" and id(each) not in excluded}


@contextmanager
def probing(subject: Subject, **changes: Any) -> Iterator[Probe]:
    """It is built on the surveyed batches, so no second reader meets the data."""
    recipe, eval_data = subject.recipe, subject.eval_data and subject.eval_data.batches
    length = recipe.options.steps_per_epoch or subject.data.length
    options = dataclasses.replace(unsaved(recipe.options), plan="graph", steps_per_epoch=length, **changes)
    with open_job(resolve(Recipe(recipe.step, subject.data.batches, recipe.config, eval_data)), options) as job:
        started = start(job)
        yield Probe(started.runner, started.startup_state["total_steps"])


def unsaved(options: Options) -> Options:
    """On one CPU device, and away from the user's run."""
    restore = options.restore if options.init_from else None
    return dataclasses.replace(options, devices="cpu", run_dir=None, restore=restore, max_time=None, fresh=False)


def values_of(variables: dict[Key, tf.Variable]) -> dict[Key, np.ndarray]:
    return {key: np.asarray(variable.numpy()) for key, variable in variables.items()}


def changed_keys(before: dict[Key, np.ndarray], after: dict[Key, np.ndarray]) -> list[Key]:
    return [key for key in before if key in after and not are_same(before[key], after[key])]


def are_same(first: Any, second: Any) -> bool:
    first, second = np.asarray(first), np.asarray(second)
    return np.array_equal(first, second) if first.dtype == object else first.tobytes() == second.tobytes()
