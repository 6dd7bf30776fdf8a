"""The global generators of Python, NumPy, TensorFlow and Keras: isolating them, and giving them back."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from stepkit.base.process.borrowing import borrowing
from stepkit.compat.in_tensorflow import tf_runtime


def derive_seed(*parts: int | str, bits: int = 31) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> (64 - bits)


@contextmanager
def keeping_global_randomness() -> Iterator[None]:
    """Whatever is seeded or drawn inside, the caller's generators then go on where they were."""

    def read() -> Any:
        return random.getstate(), np.random.get_state(), tf_runtime.global_tensorflow_seed()

    def write(state: Any) -> None:
        random.setstate(state[0])
        np.random.set_state(state[1])
        tf_runtime.put_back_tensorflow_seed(state[2])

    of_keras = tf_runtime.swap_keras_generator(None)  # Each thread has its own.
    try:
        with borrowing("global randomness", read, write):
            yield
    finally:
        tf_runtime.swap_keras_generator(of_keras)


class IsolatedRng:
    """Inside `with`, the global draws of Python, NumPy, TensorFlow and Keras come from a state of its own.

    It can be entered again and again, and carries on where it was.
    """

    def __init__(self, *source: int | str) -> None:
        self._seed = seed = derive_seed(*source)
        self._other: tuple[Any, Any] | None = None  # Of Python and NumPy. To seed them is quicker than to make one.
        self._tensorflow: tuple[Any, Any, Any] = (seed, random.Random(seed), None)

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        outer = random.getstate(), np.random.get_state()
        if self._other is None:
            random.seed(self._seed)
            np.random.seed(self._seed)
        else:
            random.setstate(self._other[0])
            np.random.set_state(self._other[1])
        self._other = outer
        self._tensorflow = tf_runtime.swap_global_randomness(self._tensorflow)


def set_random_seed(seed: int) -> None:
    keras.utils.set_random_seed(seed)
    tf_runtime.swap_keras_generator(None)  # An older Keras keeps drawing from the one that it has.


def seed_globals(*source: int | str) -> None:
    """Far quicker than an `IsolatedRng`, for code inside a run, which gives the caller's generators back at its end."""
    seed = derive_seed(*source)
    random.seed(seed)
    np.random.seed(seed)
    tf_runtime.swap_global_randomness((seed, random.Random(seed), None))
