"""Constructs a step, alike for training and for `load`, since what `__init__` draws may be in no variable."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from stepkit.compat.global_rng import set_random_seed
from stepkit.step.origin import Origin, note_origin
from stepkit.step.randomness import make_rng
from stepkit.step.record import StepRecord, record_of
from stepkit.step.train_step import BuildContext, building_with


@dataclass(frozen=True)
class BuildSettings:
    """What a step was built from. Each checkpoint has its own, since a run may continue with changes."""

    total_steps: int | None = None
    seed: int = 0
    config: Any = None
    precision: str = "float32"
    recipe_sha256: str | None = None
    raw_random: str = "stateful"  # Or "seeded". A run that was begun in format 1 keeps its old draws.
    rewrites: bool = False  # One that was begun before format 4 keeps its old rounding.


def seeded(make: Callable[[], Any], seed: int) -> Any:
    set_random_seed(seed)
    return make()


def build_step(
    make: Callable[[], Any], strategy: tf.distribute.Strategy, settings: BuildSettings, plan: str
) -> StepRecord:
    with building_with(BuildContext(settings.total_steps, make_rng(strategy, settings.seed))), strategy.scope():
        record = record_of(seeded(make, settings.seed))
    note_origin(record.step, Origin(settings.seed, settings.precision, plan == "eager"))
    return record
