"""Generators that a step's code draws from but that the step does not hold, so that no seed reaches them."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from stepkit.base.log import logger
from stepkit.inference.surroundings import surroundings_of
from stepkit.step.state.walk import walk

_WITH_VARIABLES = (tf.random.Generator, keras.random.SeedGenerator)
_GENERATORS = (*_WITH_VARIABLES, np.random.Generator, np.random.RandomState, random.Random)


@contextmanager
def warning_of_outer_generators(step: Any, title: str) -> Iterator[None]:
    held = {id(each) for _, each in walk(step) if isinstance(each, _GENERATORS)}
    named = ((key.partition(" ")[2], each) for key, each in surroundings_of(step).items() if id(each) not in held)
    before = [(name, each, _state_of(each)) for name, each in named if isinstance(each, _GENERATORS)]
    yield
    for name in sorted({name for name, each, state in before if _state_of(each) != state}):
        logger.warning(
            f"{title} draws from the generator {name}, which the step does not hold, so the seed does not reach it. "
            "Draw from self.rng, or keep that generator in an attribute of the step."
        )


def _state_of(generator: Any) -> bytes | None:
    if isinstance(generator, random.SystemRandom):
        return None
    return pickle.dumps(generator.state.numpy() if isinstance(generator, _WITH_VARIABLES) else generator)
