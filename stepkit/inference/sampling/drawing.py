"""Calls a method of a step for one block of samples, with draws that depend only on a seed and the block's number."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.compat.functions import functions_run_eagerly
from stepkit.compat.global_rng import IsolatedRng
from stepkit.data.batches import as_tensors
from stepkit.inference.outer_generators import warning_of_outer_generators
from stepkit.inference.prediction_files import Named, by_name
from stepkit.step.randomness import Seeder, own_generators_seeded
from stepkit.step.state.inventory import Inventory

_TRIAL_SEED = -1  # No user can give it.


class Drawer:
    """It runs eagerly, as the first replica, so that neither the plan nor the number of devices changes a sample."""

    def __init__(self, inventory: Inventory, seed: int) -> None:
        self.record = inventory.record
        self.seed = seed
        self.inventory = inventory
        self.has_drawn = False  # In the last first block, even if its rows do not show it.
        self._seeder = Seeder(inventory, tf.distribute.get_strategy(), seed, "sample", seeds_raw_ops=True)

    def block(self, number: int, name: str, *batch: Any) -> Named:
        """What `samples()` or `predict(batch)` returns."""
        if number:
            return self._call(self.seed, number, name, batch)
        with warning_of_outer_generators(self.record.step, f"{self.record.name}.{name}"):
            block = self._call(self.seed, 0, name, batch)
        after = self._seeder.positions()
        self._seeder.reseed(0)
        self.has_drawn = after != self._seeder.positions()
        return block

    def trial(self, name: str, *batch: Any) -> Named:
        """A block that is the same for every seed."""
        block = self._call(_TRIAL_SEED, 0, name, batch)
        self.inventory.refresh()  # A layer that was built just now may hold a generator.
        return block

    def _call(self, seed: int, number: int, name: str, batch: tuple[Any, ...]) -> Named:
        method: Callable[..., Any] = getattr(self.record.adapted, name)
        self._seeder.use_seed(seed)
        self._seeder.reseed(number)
        with (
            IsolatedRng(seed, "sample", number),
            own_generators_seeded(self.inventory, seed, "sample", number),
            self._seeder.serving_unseeded_draws(),
            functions_run_eagerly(),  # A `tf.function` would keep the seeds that it was first traced with.
        ):
            outputs = method(*as_tensors(batch))
        return _named(outputs, f"{self.record.name}.{name}", has_lists_of_rows=name == "samples")


def are_alike(first: np.ndarray, second: np.ndarray | None) -> bool:
    """But for rounding, which a GPU may not repeat."""
    if second is None or first.shape != second.shape:
        return False
    if first.dtype.kind != "f":
        return np.array_equal(first, second)
    largest = float(np.abs(first[np.isfinite(first)]).max(initial=0))
    return np.allclose(first, second, rtol=0, atol=2e-6 * largest, equal_nan=True)


def _named(outputs: Any, title: str, *, has_lists_of_rows: bool) -> Named:
    refusal = StepkitError(f"{title} must return dense tensors with one row a sample, and at least one row.")

    def array(leaf: Any) -> np.ndarray:
        if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor) or not (found := np.asarray(leaf)).shape[:1] > (0,):
            raise refusal
        return found.astype(np.float32) if found.dtype.name == "bfloat16" else found

    if has_lists_of_rows and isinstance(outputs, Mapping):
        outputs = {name: array(rows) for name, rows in outputs.items()}
    if not (named := by_name(tf.nest.map_structure(array, outputs), "" if tf.nest.is_nested(outputs) else "samples")):
        raise refusal
    return named
