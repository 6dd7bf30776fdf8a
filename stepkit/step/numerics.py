"""Precision and determinism. Both are global settings, which must not outlast a run."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import keras

from stepkit.step import upstream


@contextmanager
def computing_with(precision: str | None, *, deterministic: bool = False) -> Iterator[None]:
    """It also undoes a policy that the recipe sets meanwhile."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision or before)
    try:
        with upstream.op_determinism() if deterministic else nullcontext():
            yield
    finally:
        keras.config.set_dtype_policy(before)


def precision() -> str:
    return keras.config.dtype_policy().name
