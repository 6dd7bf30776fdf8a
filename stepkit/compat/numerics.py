"""Precision, determinism and the global seeds. All are global settings, which must not outlast a run."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import keras

from stepkit.compat.global_rng import keeping_global_randomness
from stepkit.compat.in_tensorflow import tf_runtime


@contextmanager
def computing_with(precision: str | None, *, deterministic: bool = False) -> Iterator[None]:
    """It also undoes a policy or a seed that is set meanwhile."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision or before)
    try:
        with keeping_global_randomness(), tf_runtime.op_determinism() if deterministic else nullcontext():
            yield
    finally:
        keras.config.set_dtype_policy(before)


def precision() -> str:
    return keras.config.dtype_policy().name
