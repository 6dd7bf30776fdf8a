"""A built step with its plans. The driver calls the user's code through it, and so keeps the traces true."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepkit.base.errors import StepkitError, listing
from stepkit.base.events import is_stateful
from stepkit.base.log import logger
from stepkit.compat.global_rng import IsolatedRng
from stepkit.data.specs import decode_spec, encode_spec
from stepkit.data.stream import Stream
from stepkit.driver.multi_worker import following_the_chief
from stepkit.driver.saving.python_state import STEP, read_states, write_states
from stepkit.optimize.monitoring.gauges import Gauges
from stepkit.optimize.monitoring.health import Health
from stepkit.plans.eager import EagerPlan
from stepkit.plans.graph import GraphPlan
from stepkit.plans.plan import Plan
from stepkit.plans.tracing.task import Setup, Task
from stepkit.plans.xla.compiled import XlaPlan
from stepkit.plans.xla.fused import FusedPlan
from stepkit.step.origin import kept_with
from stepkit.step.randomness import Seeder
from stepkit.step.state.averaging import averaged_weights
from stepkit.step.state.inventory import Owner
from stepkit.step.state.settings import Settings
from stepkit.step.state.trainable_flags import write_flags

PLANS: dict[str, type[Plan]] = {each.name: each for each in (EagerPlan, GraphPlan, XlaPlan, FusedPlan)}


@dataclass(frozen=True)
class RunnerState:
    """What a `StepRunner` holds in no variable."""

    plan: str = "graph"
    position: dict[str, Any] = field(default_factory=dict)
    sums: list[Any] = field(default_factory=list)
    specs: dict[str, list[Any]] = field(default_factory=dict)
    compiled_shapes: dict[str, list[int]] = field(default_factory=dict)
    rebuilt_in: list[int] = field(default_factory=list)
    trainable: dict[str, bool] = field(default_factory=dict)
    watched: dict[str, list[str]] = field(default_factory=dict)
    micro_batches: dict[str, Any] = field(default_factory=dict)


class PythonSide(NamedTuple):
    """What is restored of a step beside its variables."""

    trainable: dict[str, bool]  # The flags that hooks have changed.
    states: dict[str, Any]


class StepRunner:
    def __init__(self, setup: Setup, plan: str, data: Stream, eval_data: Stream | None) -> None:
        self.inventory = setup.inventory
        self.record = record = setup.inventory.record
        self.health = Health(setup.inventory)
        self.health.admit_new()
        self.gauges = Gauges(setup.inventory)
        self.rebuilt_in: list[int] = []  # The epochs whose start_epoch made or replaced a part of the step.
        self.set_by_hooks: dict[str, bool] = {}  # The `trainable` flags that hooks have changed, as they are now.
        self.stateful = {STEP: record.step} if is_stateful(record.step) else {}
        self.builds_evaluation: Callable[[], bool] = lambda: True  # It is asked once training is built.
        self._seed = setup.seed
        self._is_saved = setup.is_saved
        self._strategy = setup.strategy
        self._coordinator = setup.coordinator
        self._sample_seeder = Seeder(setup.inventory, setup.strategy, setup.seed, "samples")
        for stream in filter(None, (data, eval_data)):
            stream.step = record.step
        self.training = PLANS[plan](Task(setup, "train", record.train), data)
        self.evaluation = None
        if eval_data is not None:
            if record.evaluate is None:
                raise StepkitError(
                    f"The recipe has eval_data, but {record.name} has no evaluate method. Add "
                    "`def evaluate(self, batch)`, which returns a dict of values, or drop eval_data."
                )
            uncompiled = EagerPlan if plan == "eager" else GraphPlan
            self.evaluation = uncompiled(Task(setup, "evaluate", record.evaluate), eval_data)
        kept_with(record.step).shapes = [plan.specs for plan in self.plans]

    @property
    def plans(self) -> list[Plan]:
        return [each for each in (self.training, self.evaluation) if each is not None]

    def get_state(self) -> RunnerState:
        own = {self._name_of(plan): list(map(encode_spec, plan.specs.known)) for plan in self.plans}
        return RunnerState(
            plan=self.training.name,
            position=dataclasses.asdict(self.training.stream.position()),
            sums=self.training.task.sums.saved(),
            specs={name: known for each in self._coordinator.gather("shapes", own) for name, known in each.items()},
            compiled_shapes={plan.task.name: list(plan.specs.compiled_shapes) for plan in self.plans},
            rebuilt_in=self.rebuilt_in,
            trainable=self.set_by_hooks,
            watched=self.gauges.saved(),
            micro_batches=dataclasses.asdict(self.training.task.setup.splitting),
        )

    def set_state(self, state: RunnerState, iteration: int) -> None:
        """The position and the flags come back as the data is replayed and the step is restored."""
        self.rebuilt_in = list(state.rebuilt_in)
        self.training.done = iteration
        self.training.task.setup.splitting.resume(state.micro_batches, iteration)
        self.training.task.sums.resume(state.sums)
        self.gauges.resume(state.watched)
        for plan in self.plans:
            plan.specs.compiled_shapes = list(state.compiled_shapes.get(plan.task.name, []))
            saved = state.specs.get(self._name_of(plan), [])
            if plan.stream.reads_the_model:
                plan.specs.known = list(map(decode_spec, saved))
            else:
                plan.specs.resume(saved, plan.stream.current.spec())

    def start_epoch(self, number: int) -> set[Owner]:
        """Gives what it replaced."""
        if self.record.start_epoch is None:
            return set()
        before = self.inventory.parts()
        with (
            following_the_chief(self._coordinator, self.inventory),
            self.open_to_change("start_epoch", number),
            self._strategy.scope(),
        ):
            self.record.start_epoch(number)
        replaced = self.inventory.replaced_since(before)
        if (replaced or self.inventory.parts().keys() != before.keys()) and number not in self.rebuilt_in:
            self.rebuilt_in.append(number)
        return replaced

    def build(self, *, thoroughly: bool = False) -> None:
        for plan in self.plans:
            # An evaluation's first batch would be drawn an epoch early.
            has_a_batch = plan.specs.known or not plan.stream.reads_the_model
            if plan is self.training or (has_a_batch and self.builds_evaluation()):
                plan.build(thoroughly=thoroughly)
        self.health.admit_new()

    def forget(self) -> None:
        for plan in self.plans:
            plan.forget()

    @contextmanager
    def open_to_change(self, purpose: str, epoch: int) -> Iterator[None]:
        """Around plain Python that may change what the graphs have frozen."""
        before = Settings(self.record.step)
        with IsolatedRng(self._seed, purpose, epoch):
            yield
        if (after := Settings(self.record.step)).differ_from(before):
            if purpose == "hooks" and self._is_saved and not self.stateful:
                _warn_of_unsaved(after.reassigned_since(before))
            flags = before.trainable_flags
            changed = {path: now for path, now in after.trainable_flags.items() if flags.get(path, now) != now}
            # A resume calls start_epoch again, but no hook.
            self.set_by_hooks |= {
                path: changed[path] for path in changed if purpose == "hooks" or path in self.set_by_hooks
            }
            self.inventory.refresh()
            self.forget()

    def python_side(self) -> PythonSide:
        return PythonSide(dict(self.set_by_hooks), read_states(self.stateful))

    def restore_python_side(self, saved: PythonSide) -> None:
        self.set_by_hooks = dict(saved.trainable)
        if saved.trainable or (self.stateful and saved.states):
            before = Settings(self.record.step)
            write_flags(self.record.step, saved.trainable)
            write_states(self.stateful, saved.states)
            if Settings(self.record.step).differ_from(before):
                self.inventory.refresh()
                self.forget()

    def samples(self) -> Any:
        """Runs eagerly, as the first replica, so that it may also use NumPy or draw a chart."""
        assert self.record.samples is not None
        with averaged_weights(self.inventory), IsolatedRng(self._seed, "samples"):
            self._sample_seeder.reseed(0)
            samples = self.record.samples()
        self.inventory.refresh()
        return samples

    def _name_of(self, plan: Plan) -> str:
        """Where each worker loads its own rows, each has its own shapes."""
        worker = self._coordinator.index
        return f"{plan.task.name}:{worker}" if plan.task.gets_own_rows and worker else plan.task.name


def _warn_of_unsaved(paths: Iterable[tuple[str, ...]]) -> None:
    if names := [".".join(path) for path in paths if path[-1] != "trainable"]:
        logger.warning(
            f"A hook has changed the Python attribute {listing(names[:3])}, which a resume would lose. "
            "Keep it in a tf.Variable, or give the step get_state and set_state.",
            extra={"has_check": True},
        )
