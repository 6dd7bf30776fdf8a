"""Compares what one step does on one replica and on two, from the same weights."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from stepkit.checking.draws import Pattern, TamedDraws
from stepkit.checking.probe import Probe, changed_keys, values_of
from stepkit.checking.spy import Spy
from stepkit.step.state.inventory import Key, replica_parts, rolled_back

_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 5e-2
_JITTER, _NUDGE = 2e-2, 1e-6
_NOISE_MARGIN, _HOPELESS_NOISE = 10, 0.02
_NONE = np.zeros(1)

Weights = dict[Key, np.ndarray]


class Quantity(NamedTuple):
    is_gradient: bool  # Of a whole model. Otherwise it is the change of a variable that the step assigns itself.
    name: str


Effects = dict[Quantity, np.ndarray]


class Mismatch(NamedTuple):
    on_one: np.ndarray
    on_two: np.ndarray


class Twins:
    """It compares gradients, since Adam hides a wrong scale."""

    def __init__(self, one: Probe, two: Probe) -> None:
        self._one, self._two = one, two
        self._spies = {each: Spy(each.inventory, applies=False) for each in (one, two)}
        self._draws = TamedDraws()
        is_narrow = any("16" in layer.compute_dtype for layer in one.inventory.layers.values())
        self._tolerance = _TOLERANCE_IN_16_BITS if is_narrow else _TOLERANCE
        for each in (one, two):
            each.training.forget()

    def mismatches(self, batch: Any, at: int, period: int) -> dict[Quantity, Mismatch]:
        """A fault shows under every pattern of draws and at any weights. A ReLU that rounding has tipped does not."""
        found: dict[Quantity, Mismatch] = {}
        cleared: set[Quantity] = set()
        for trial, pattern in enumerate([Pattern(period, True), Pattern(1, False)] * 2):
            self._draws.use(pattern)
            weights = self._shaken(values_of(self._shared_state()), _JITTER, trial)
            on_one, on_two = (self._effects(each, weights, batch, at) for each in (self._one, self._two))
            errors = {each: _error(on_one.get(each), on_two.get(each)) for each in {**on_one, **on_two}}
            cleared.update(each for each, error in errors.items() if error <= self._tolerance)
            if errors and errors.keys() | found.keys() <= cleared:
                break
            nudged = self._effects(self._one, self._shaken(weights, _NUDGE, trial), batch, at)
            for quantity, error in errors.items():
                noise = _error(on_one.get(quantity), nudged.get(quantity)) if quantity in on_one else 0
                if noise < _HOPELESS_NOISE and error <= _NOISE_MARGIN * noise:
                    cleared.add(quantity)
                elif noise < _HOPELESS_NOISE and error > self._tolerance:
                    found.setdefault(quantity, Mismatch(on_one.get(quantity, _NONE), on_two.get(quantity, _NONE)))
        return {quantity: mismatch for quantity, mismatch in found.items() if quantity not in cleared}

    def runs_on_one(self, batch: Any) -> bool:
        try:
            self._effects(self._one, {}, batch, 0)
        except Exception:  # The step may fix its batch size.
            return False
        return True

    def _shared_state(self) -> dict[Key, tf.Variable]:
        """A variable that is summed when it is read has no one value to copy."""
        others = self._two.inventory.variables
        return {
            key: each
            for key, each in self._one.weights_and_statistics().items()
            if key.owner.kind in ("models", "variables") and key in others and each.shape == others[key].shape
            if others[key].synchronization != tf.VariableSynchronization.ON_READ
        }

    def _shaken(self, weights: Weights, amount: float, seed: int) -> Weights:
        """Weights that begin at zero would hide gradients, and hold a ReLU at its very edge."""
        rng, variables, shaken = np.random.default_rng(seed), self._one.inventory.variables, dict(weights)
        for key, value in weights.items():
            if variables[key].trainable and variables[key].dtype.is_floating:
                scaled = value * (1 + amount * rng.normal(size=value.shape))
                shaken[key] = np.where(value == 0, amount * rng.random(value.shape), scaled).astype(value.dtype)
        return shaken

    def _effects(self, probe: Probe, weights: Weights, batch: Any, at: int) -> Effects:
        spy, state = self._spies[probe], probe.weights_and_statistics()
        state = {key: each for key, each in state.items() if key.owner.kind != "optimizers" and each.dtype.is_numeric}
        with rolled_back(probe.inventory):
            for key, value in weights.items():
                for part in replica_parts(probe.inventory.variables[key]):
                    part.assign(value)
            probe.set_counter(at)
            before = values_of(state)
            with spy.watching(), self._draws.tracing():
                probe.run(batch, at)
            after = values_of(state)
        assigned = changed_keys(before, after)
        changes = {Quantity(False, str(key)): _flat(after[key]) - _flat(before[key]) for key in assigned}
        gradients = spy.take_gradients()
        for owner in dict.fromkeys(key.owner for key in gradients):
            own = [_flat(gradient) for key, gradient in sorted(gradients.items()) if key.owner == owner]
            changes[Quantity(True, owner.name)] = np.concatenate(own)
        return changes


def _flat(value: np.ndarray) -> np.ndarray:
    return np.asarray(value, np.float64).ravel()


def _error(reference: np.ndarray | None, other: np.ndarray | None) -> float:
    """Relative to the larger. It is NaN where the reference tells nothing: not finite, or zero like the other."""
    if reference is None or other is None or reference.shape != other.shape:
        return float("inf")
    if not np.isfinite(reference).all() or not (reference.any() or other.any()):
        return float("nan")
    if not np.isfinite(other).all():
        return float("inf")
    return float(np.linalg.norm(reference - other) / max(np.linalg.norm(reference), np.linalg.norm(other)))
