"""Whether a file gives the outputs of its Keras model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stepkit.inference.exporting.converters.trials import Named, Trial

_TOLERANCE = 1e-3  # As a share of an output's largest value. Rounding stays far below it, and a wrong op far above.
_NEAR_ZERO = 1e-6
_STANDARD_ERRORS = 6


class Mismatch(Exception):
    """How a file's outputs differ."""


class Agreement(NamedTuple):
    difference: float | None  # The largest, in the outputs that are not random. None if all are.
    has_random_outputs: bool


def compare(run: Callable[[Named], Named], trials: Sequence[Trial]) -> Agreement:
    differences, has_random_outputs = [], False
    for trial in trials:
        outputs = [run(trial.inputs) for _ in trial.outputs]
        for name in trial.outputs[0]:
            expected, found = (np.stack([each[name] for each in side]) for side in (trial.outputs, outputs))
            if found.shape != expected.shape:
                raise Mismatch(f"'{name}' has the shape {found.shape[1:]}, and not {expected.shape[1:]}")
            if expected.dtype == object:
                differences.append(_difference_of_texts(name, expected, found))
            elif _is_random(expected):
                _compare_draws(name, expected.astype(float), found.astype(float))
                has_random_outputs = True
            else:
                differences.append(_difference(name, expected, found))
    return Agreement(max(differences, default=None), has_random_outputs)


def _allowance(expected: np.ndarray) -> float:
    if expected.dtype.kind != "f":
        return 0
    return _TOLERANCE * float(np.abs(expected[np.isfinite(expected)]).max(initial=0)) + _NEAR_ZERO


def _is_random(calls: np.ndarray) -> bool:
    return not np.allclose(calls, calls[:1], rtol=0, atol=_allowance(calls) / 10, equal_nan=True)


def _difference(name: str, expected: np.ndarray, found: np.ndarray) -> float:
    is_finite = np.isfinite(expected)
    difference = float(np.abs(found[is_finite].astype(float) - expected[is_finite]).max(initial=0))
    if not difference <= _allowance(expected):
        raise Mismatch(f"'{name}' is off by {difference:.2g}, where {_allowance(expected):.1g} is allowed")
    return difference


def _difference_of_texts(name: str, expected: np.ndarray, found: np.ndarray) -> float:
    if [each if isinstance(each, bytes) else str(each).encode() for each in found.flat] != list(expected.flat):
        raise Mismatch(f"'{name}' holds other texts")
    return 0


def _compare_draws(name: str, expected: np.ndarray, found: np.ndarray) -> None:
    """The two draw other numbers, so only their means and spreads can agree, and only as closely as chance allows."""
    spreads = (np.abs(each - each.mean(0)) for each in (expected, found))
    for what, (ours, theirs) in {"mean": (expected, found), "spread": tuple(spreads)}.items():
        gap = np.sqrt(np.mean(np.square(ours.mean(0) - theirs.mean(0))))
        chance = np.sqrt(np.mean(ours.var(0) + theirs.var(0)) / len(ours))
        if not gap <= _STANDARD_ERRORS * chance + _allowance(expected):
            raise Mismatch(f"the {what} of '{name}' over {len(ours)} random draws is off by {gap:.2g}")
