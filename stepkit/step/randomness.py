"""Draws that depend on the seed and the position in the run, never on what was drawn before."""

import functools
import random
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from stepkit.compat.functions import unconverted
from stepkit.compat.global_rng import derive_seed
from stepkit.compat.in_tensorflow import tf_runtime
from stepkit.step.raw_random import RawRandom
from stepkit.step.state.inventory import Inventory, backing, replica_parts, snapshot_of
from stepkit.step.state.walk import walk

_OWN_GENERATORS = (tf.random.Generator, np.random.Generator, np.random.RandomState, random.Random)


class _Generator(tf.random.Generator):  # type: ignore[misc]
    """Can also draw in the strategy's scope outside a replica, as `__init__` and `start_epoch` may."""

    @unconverted
    def skip(self, delta: Any) -> Any:
        if not tf.distribute.in_cross_replica_context():
            return super().skip(delta)
        arguments = {"alg": self.algorithm, "delta": tf.cast(delta, tf.uint64)}
        first, *_ = (tf.raw_ops.RngReadAndSkip(resource=each.handle, **arguments) for each in replica_parts(self.state))
        return first


def make_rng(strategy: tf.distribute.Strategy, seed: int) -> tf.random.Generator:
    with strategy.scope():
        start = [0, 0, derive_seed(seed, "build", bits=63)]
        state = tf.Variable(start, dtype=tf.int64, trainable=False, name="rng")
    # Outside the scope it does not hash the replica into each draw: the Seeder puts it into the key.
    return _Generator(state=state, alg="philox")


class Seeder:
    """Sets each generator's state from the seed, a purpose, a counter and the replica."""

    def __init__(
        self,
        inventory: Inventory,
        strategy: tf.distribute.Strategy,
        seed: int,
        purpose: str,
        *,
        seeds_raw_ops: bool = False,
    ) -> None:
        self._inventory = inventory
        self._replicas = strategy.num_replicas_in_sync
        self._source = (seed, purpose)
        with strategy.scope():
            self._fallback = keras.random.SeedGenerator(0)
        self._raw = RawRandom(strategy) if seeds_raw_ops else None

    def use_seed(self, seed: int) -> None:
        """From the next `reseed` on. One that is already in a graph keeps the old seed."""
        self._source = (seed, self._source[1])

    def own_variables(self) -> list[tf.Variable]:
        """The states that no step holds. Within a replica, only those of that replica."""
        is_one = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        raw = [] if self._raw is None else [self._raw.state] if is_one else self._raw.states
        return [backing(self._fallback.state), *raw]

    def reseed(self, counter: Any, used: Container[int] | None = None) -> None:
        """Call it in each replica. `used` narrows it to the variables with those ids."""
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        for state, starts, stride in self._states():
            if used is None or any(id(part) in used for part in (state, *replica_parts(state))):
                start = tf.gather(tf.constant(starts, tf.int64), replica)
                state.assign(start + tf.constant(stride, tf.int64) * counter)

    def positions(self) -> list[list[int]]:
        """Of the first replica's generators. A draw moves one."""
        return [replica_parts(state)[0].numpy().tolist() for state, _, _ in self._states()]

    @contextmanager
    def serving_unseeded_draws(self) -> Iterator[None]:
        """Makes `keras.random.*(seed=None)` and `tf.random.*` draw from generators that are reseeded like the rest."""
        before = tf_runtime.swap_keras_generator(self._fallback)
        try:
            with self._raw.serving() if self._raw else nullcontext():
                yield
        finally:
            tf_runtime.swap_keras_generator(before)

    def _states(self) -> Iterator[tuple[tf.Variable, list[list[int]], list[int]]]:
        """Each state, its value on each replica at counter 0, and what a count adds to it."""
        replicas = range(self._replicas)
        if (rng := self._inventory.record.rng) is not None:
            # Philox: the low and the high word of the position, then the key.
            yield rng.state, [[0, 0, derive_seed(*self._source, r, bits=63)] for r in replicas], [0, 1, 0]
        if self._raw is not None:
            yield self._raw.state, [[0, 0, derive_seed(*self._source, "raw", r, bits=63)] for r in replicas], [0, 1, 0]
        for name, generator in self._keras_generators():
            starts = [[derive_seed(*self._source, name, r, word) for word in (0, 1)] for r in replicas]
            yield backing(generator.state), starts, [1, 0]  # Keras counts its draws in the second word.

    def _keras_generators(self) -> Iterator[tuple[int | str, Any]]:
        yield "", self._fallback
        for key, generator in self._inventory.seed_generators.items():
            # Layers that were given one seed keep drawing alike, as when an image and its mask are flipped.
            given = generator.get_config()["seed"]
            yield str(key) if given is None else given, generator


@contextmanager
def own_generators_seeded(inventory: Inventory, *source: int | str) -> Iterator[None]:
    """The generators that a step has made for itself, which a run leaves to go their own way, start from `source`."""
    with ExitStack() as stack:
        for path, held in walk(inventory.record.step):
            if isinstance(held, _OWN_GENERATORS) and held is not inventory.record.rng:
                stack.callback(_seed_own(held, derive_seed(*source, *path)))
        yield


def _seed_own(generator: Any, seed: int) -> Callable[[], object]:
    """Gives a function that undoes it."""
    if isinstance(generator, tf.random.Generator):
        undo = snapshot_of([generator.state])
        for part in replica_parts(generator.state):  # The last word is the key.
            part.assign([0] * (part.shape[0] - 1) + [seed], read_value=False)
        return undo
    if isinstance(generator, random.SystemRandom):
        return lambda: None
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        before, bits.state = bits.state, type(bits)(seed).state
        return functools.partial(setattr, bits, "state", before)
    if isinstance(generator, random.Random):
        undo = functools.partial(generator.setstate, generator.getstate())
    else:
        undo = functools.partial(generator.set_state, generator.get_state())
    generator.seed(seed)
    return undo
