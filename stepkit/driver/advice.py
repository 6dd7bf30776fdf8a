"""Errors of TensorFlow's whose own words do not lead to the fix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from stepkit.base.errors import StepkitError


@contextmanager
def explaining_tensorflow() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "`merge_call` called while defining a new graph" not in str(error):
            raise
        raise StepkitError(
            "On several devices an update cannot stand in a branch or a loop on a tensor, nor in a tf.function "
            "outside the step, nor use gradient_accumulation_steps. Branch with self.every(k), or on a plain "
            "attribute that start_epoch sets."
        ) from error
    except tf.errors.AlreadyExistsError as error:
        if not (lock := re.search(r"cache lockfile already exists \('(.*?)'\)", error.message)):
            raise
        raise StepkitError(
            f"The data's cache is locked, as it stays after a kill in the first pass. If no other process is "
            f"filling it, delete {lock[1]} and start again."
        ) from error
