"""Training or evaluation: one of the step's methods, and all that surrounds a single call of it."""

from collections.abc import Callable, Container, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.epoch import ROW_KEYS, Values
from stepkit.base.errors import StepkitError, kind_of
from stepkit.base.log import logger
from stepkit.compat.functions import helpers_inlined, inlined, unconverted
from stepkit.compat.global_rng import IsolatedRng
from stepkit.compat.in_tensorflow.tf_moments import with_right_second_derivatives
from stepkit.distribute.coordinator import Coordinator
from stepkit.distribute.cudnn_rnns import rnns_taking_empty_batches
from stepkit.distribute.empty_batches import taking_empty_batches
from stepkit.distribute.replicas import row_count, split, sum_over_replicas
from stepkit.mistakes.batch_keys import naming_batch_keys
from stepkit.mistakes.lookout import Lookout
from stepkit.optimize.applying import naming_untrained, summing_first
from stepkit.optimize.micro_batches.splitting import Splitting, splitting_by
from stepkit.optimize.monitoring.observing import Observer, observed_by
from stepkit.optimize.recomputation import recomputing_alike
from stepkit.optimize.shortcuts.fused_batch_norm import normalising_with_kernels
from stepkit.optimize.shortcuts.kernels import Use, using_kernels
from stepkit.plans.variants import Answer
from stepkit.step.logs.sums import Slot, Sums, parts_of
from stepkit.step.randomness import Seeder
from stepkit.step.state.counters import Counters
from stepkit.step.state.inventory import Inventory
from stepkit.step.train_step import answering_every, refuse_every


@dataclass(frozen=True)
class Setup:
    """A built step, and where and how it runs."""

    inventory: Inventory
    strategy: tf.distribute.Strategy
    seed: int
    syncs_batch_norm: bool = True
    is_saved: bool = False
    coordinator: Coordinator = field(default_factory=Coordinator)
    rewrites: bool = True  # They round otherwise, so a run that was begun without them goes on so.
    fused_kernels: bool = True
    seeds_raw_ops: bool = True
    lookout: Lookout | None = None  # In a run.
    splitting: Splitting = field(default_factory=Splitting)


class Task:
    def __init__(self, setup: Setup, name: str, method: Callable[[Any], Any]) -> None:
        self.setup = setup
        self.name = name
        self.is_training = name == "train"
        self.record = setup.inventory.record
        self.title = f"{self.record.name}.{name}"
        self.lookout = setup.lookout if self.is_training and setup.lookout else Lookout(setup.inventory)
        self.counters = Counters(self.record.step)  # Of the traces that are in use.
        self.sums = Sums()
        self.metrics = self.record.open_metrics()
        self.gets_own_rows = False  # Its batches are not global ones, but this worker's part of them.
        self.recomputes = False  # It has been seen to use `tf.recompute_grad`.
        self.observer: Observer | None = None  # Of its updates. It is part of what is traced.
        self._has_built = False
        self._method = method
        self.seeder = Seeder(setup.inventory, setup.strategy, setup.seed, name, seeds_raw_ops=setup.seeds_raw_ops)

    def reseed(self, counter: Any, used: Container[int] | None = None) -> None:
        self.setup.strategy.run(unconverted(lambda: self.seeder.reseed(counter, used)))

    def building_randomness(self, done: int) -> IsolatedRng:
        """For a trace. What the first one builds must draw as in the run's first start, wherever it is resumed."""
        is_first, self._has_built = not self._has_built, True
        return IsolatedRng(self.setup.seed, self.name, 0 if is_first else done)

    def run(self, batch: Any, answer_every: Answer) -> tuple[list[int], tf.Tensor]:
        """One step on a global batch. Gives rows of the sums, and the (sum, weight) to add to each."""
        slots: list[Slot] = []
        if not tf.executing_eagerly():
            self.counters.before_a_trace(answer_every)

        def pairs_of(logs: Any, share: Any) -> tf.Tensor:
            parts = parts_of(self._checked(logs), row_count(share))
            slots[:] = parts
            # In float64, in which counts stay exact. `strategy.reduce` would copy to the host, and wait for it.
            return sum_over_replicas(tf.stack(list(parts.values()))) if parts else tf.zeros([0, 2], tf.float64)

        pairs = self.call(batch, answer_every if self.is_training else refuse_every, pairs_of)
        return self.sums.reserve(slots), self.setup.strategy.experimental_local_results(pairs)[0]

    def call(self, batch: Any, answer_every: Answer, digest: Callable[[Any, Any], Any]) -> Any:
        """Calls the method on each replica's share, and gives `digest(what it returns, share)` for each."""
        strategy, policy = self.setup.strategy, keras.config.dtype_policy()
        is_split = strategy.num_replicas_in_sync > 1
        fuses = self.setup.fused_kernels and not is_split
        kernels: Use = "on dense gradients" if self.record.is_compiled_model else "always"

        def on_replica(share: Any) -> Any:
            keras.config.set_dtype_policy(policy)  # Keras keeps one for each thread, and so for each replica.
            sharing = taking_empty_batches(syncs_batch_norm=self.setup.syncs_batch_norm) if is_split else nullcontext()
            with (
                self.seeder.serving_unseeded_draws(),
                sharing,
                recomputing_alike(self._forward_state),
                splitting_by(self.setup.splitting),
            ):
                return digest(inlined(self._method)(share), share)

        with (
            answering_every(self.record.step, answer_every),
            helpers_inlined(self.record.step),
            summing_first(self.setup.inventory.optimizers.values()),
            normalising_with_kernels(self.setup.inventory.layers.values() if fuses else []),
            using_kernels(kernels if self.setup.fused_kernels else "never"),
            rnns_taking_empty_batches(self.setup.inventory.layers.values()),
            with_right_second_derivatives(),
            observed_by(self.observer),
            self.metrics.watching(),
            naming_untrained(self.setup.inventory),
            naming_batch_keys(self.title, batch),
        ):
            shares = split(strategy, batch, is_own_rows=self.gets_own_rows)
            return strategy.run(unconverted(on_replica), args=(shares,))

    def count_step(self) -> None:
        if self.is_training and not self.record.counts_itself:
            self.record.iteration.assign_add(tf.constant(1, self.record.iteration.dtype), read_value=False)

    def read(self) -> Values:
        return self.metrics.read(self.sums.read())

    def reset(self) -> None:
        self.sums.reset()
        self.metrics.reset()

    def _forward_state(self) -> list[tf.Variable]:
        self.recomputes = True
        own = {id(each): each for key, each in self.setup.inventory.variables.items() if key.owner.kind != "optimizers"}
        return [*own.values(), *self.seeder.own_variables()]

    def _checked(self, logs: Any) -> Mapping[Any, Any]:
        if logs is None:
            return {}
        if not isinstance(logs, Mapping):
            cause = f"{self.title} returns {kind_of(logs)}, which has no name to log it by."
            message = cause + " Return a dict: {'loss': loss}."
            if not self.record.counts_itself:
                raise StepkitError(message)
            logger.warning(message)  # An object that was written for another loop trains as it is.
            return {}
        if self.is_training and (taken := logs.keys() & ROW_KEYS):
            raise StepkitError(f"{self.title} returns '{min(taken)}', a name that the history uses itself. Rename it.")
        return logs
