"""The kinds of data that a recipe may give, and how each opens a pass."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.base.errors import StepkitError, kind_of
from stepkit.compat.global_rng import IsolatedRng
from stepkit.data.passes import Pass
from stepkit.data.sources.arrays import Arrays, ArraysPass
from stepkit.data.sources.cached import CachedPass
from stepkit.data.sources.datasets import DatasetPass
from stepkit.data.sources.iterables import IterablePass, is_indexed
from stepkit.data.sources.own_rows import LoadedPass, OwnRows, loaded_dataset
from stepkit.distribute.replicas import ReplicaRange


@dataclass(frozen=True)
class EachPass:
    """Data that is built anew for each pass. Each pass has its own seed, so a resume replays one pass at most.

    Attributes:
        make: Called as `make(seed)` at the start of a pass. It returns a `tf.data.Dataset` or any iterable of
            batches, and must give the same batches for the same seed.

    Raises:
        StepkitError: `make` is not callable.

    Example:
        >>> def one_pass(seed):
        ...     return tf.data.Dataset.range(8).shuffle(8, seed=seed).batch(4)
        >>> len(next(stepkit.endless(stepkit.EachPass(one_pass), seed=0)))
        4
    """

    make: Callable[[int], Any]

    def __post_init__(self) -> None:
        if not callable(self.make):
            raise StepkitError(
                f"EachPass was given {kind_of(self.make)}. Give it a function that takes a seed and builds one pass."
            )


def open_pass(source: Any, seed: int, replica_range: ReplicaRange, *, repeat: bool, after: Pass | None = None) -> Pass:
    if isinstance(source, EachPass):
        with IsolatedRng(seed, "make"):
            made = checked_source(source.make(seed), "What EachPass's function returned")
            return open_pass(made, seed, replica_range, repeat=False)
    if isinstance(source, OwnRows) and isinstance(source.batches, tf.data.Dataset):
        dataset = after.dataset if isinstance(after, DatasetPass) else loaded_dataset(source, replica_range)
        opened = DatasetPass(dataset, repeat=repeat, after=after)
        opened.holds_own_rows = True
        return opened
    if isinstance(source, OwnRows):
        light = open_pass(source.batches, seed, replica_range, repeat=repeat)
        return LoadedPass(light, source.load, replica_range, seed)
    if isinstance(source, CachedPass):
        return source
    if isinstance(source, Arrays):
        return ArraysPass(source, seed)
    if isinstance(source, tf.data.Dataset):
        return DatasetPass(source, repeat=repeat, after=after)
    return IterablePass(source, seed)


def passes_are_independent(source: Any) -> bool:
    """Whether a pass can be opened without going through those before it."""
    return isinstance(_batches_of(source), Arrays | EachPass) or type(_batches_of(source)) in (list, tuple)


def is_single_use(source: Any) -> bool:
    # An iterator class of the user's own may rewind in __iter__.
    package = type(_batches_of(source)).__module__.partition(".")[0]
    return isinstance(_batches_of(source), Iterator) and package in ("builtins", "itertools", "tensorflow")


def checked_source(source: Any, what: str) -> Any:
    """The source, with any `EachPass` outermost."""
    if isinstance(source, OwnRows) and isinstance(source.batches, EachPass):
        return EachPass(lambda seed: OwnRows(source.batches.make(seed), source.load))
    _check(_batches_of(source), what)
    return source


def _batches_of(source: Any) -> Any:
    return source.batches if isinstance(source, OwnRows) else source


def _check(source: Any, what: str) -> None:
    if isinstance(source, Arrays | CachedPass | EachPass | tf.data.Dataset):
        return
    is_tuple_of_arrays = isinstance(source, tuple) and source and all(map(_is_array, source))
    if _is_array(source) or isinstance(source, Mapping) or is_tuple_of_arrays:
        raise StepkitError(
            f"{what} is {kind_of(source)}, which looks like examples, not batches. "
            "Wrap it: stepkit.Arrays(arrays, batch_size). Ready-made batches go in a list."
        )
    if isinstance(source, str | bytes | os.PathLike) or not (isinstance(source, Iterable) or is_indexed(source)):
        raise StepkitError(
            f"{what} is {kind_of(source)}. Give stepkit.Arrays, stepkit.EachPass, a tf.data.Dataset, "
            "a keras.utils.PyDataset or a list of batches."
        )


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | tf.RaggedTensor) or hasattr(value, "__array__")
