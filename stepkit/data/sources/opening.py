"""The kinds of data that a recipe may give, and how each opens a pass."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.base.errors import StepkitError, kind_of
from stepkit.compat.global_rng import IsolatedRng
from stepkit.data.passes import Pass, Reading
from stepkit.data.sources.arrays import Arrays, ArraysPass
from stepkit.data.sources.cached import CachedPass
from stepkit.data.sources.datasets import DatasetPass, extent_of
from stepkit.data.sources.iterables import IterablePass
from stepkit.data.sources.nothing import NoData, NoDataPass
from stepkit.data.sources.own_rows import LoadedPass, OwnRows, loaded_dataset
from stepkit.data.sources.python_sources import is_indexed, length_of


@dataclass(frozen=True)
class EachPass:
    """Data that is built anew for each pass. Each pass has its own seed, so a resume replays one pass at most.

    Attributes:
        make: Called as `make(seed)` at the start of a pass. It returns a `tf.data.Dataset` or any iterable of
            batches, and must give the same batches for the same seed. Written as `make(seed, step)`, it is also
            given the step, and then each batch is drawn just before its step unless `prefetch` is set.

    Raises:
        StepkitError: `make` is not callable.

    Example:
        >>> def one_pass(seed):
        ...     return tf.data.Dataset.range(8).shuffle(8, seed=seed).batch(4)
        >>> len(next(stepkit.endless(stepkit.EachPass(one_pass), seed=0)))
        4
    """

    make: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.make):
            raise StepkitError(
                f"EachPass was given {kind_of(self.make)}. Give it a function that takes a seed and builds one pass."
            )


def open_pass(
    source: Any, seed: int, reading: Reading, *, repeat: bool, after: Pass | None = None, step: Any = None
) -> Pass:
    if isinstance(source, EachPass):
        with IsolatedRng(seed, "make"):
            made = source.make(seed, step=step) if takes_the_step(source) else source.make(seed)
            made = checked_source(made, "What EachPass's function returned")
            return open_pass(made, seed, reading, repeat=False, step=step)
    if isinstance(source, OwnRows) and isinstance(source.batches, tf.data.Dataset):
        dataset = after.dataset if isinstance(after, DatasetPass) else loaded_dataset(source, reading)
        return DatasetPass(dataset, reading, repeat=repeat, after=after, holds_own_rows=True)
    if isinstance(source, OwnRows):
        return LoadedPass(open_pass(source.batches, seed, reading, repeat=repeat), source.load, reading, seed)
    if isinstance(source, CachedPass):
        return source
    if isinstance(source, NoData):
        return NoDataPass()
    if isinstance(source, Arrays):
        return ArraysPass(source, seed)
    if isinstance(source, tf.data.Dataset):
        return DatasetPass(source, reading, repeat=repeat, after=after)
    return IterablePass(source, seed, reading)


def takes_the_step(source: Any) -> bool:
    """Whether it is an `EachPass` whose function needs an argument named `step` beside its first."""
    try:
        others = list(inspect.signature(source.make).parameters.values())[1:] if isinstance(source, EachPass) else []
    except ValueError:  # A built-in that does not tell them.
        return False
    return any(each.name == "step" and each.default is each.empty for each in others)


def extent_unread(source: Any) -> tuple[int | None, bool]:
    """The batches in a pass and whether it is endless, as far as that shows without opening one."""
    source = batches_of(source)
    return extent_of(source) if isinstance(source, tf.data.Dataset) else length_of(source)


def passes_are_independent(source: Any) -> bool:
    """Whether a pass can be opened without going through those before it."""
    return isinstance(batches_of(source), Arrays | EachPass | NoData) or type(batches_of(source)) in (list, tuple)


def is_single_use(source: Any) -> bool:
    # An iterator class of the user's own may rewind in __iter__.
    package = type(batches_of(source)).__module__.partition(".")[0]
    return isinstance(batches_of(source), Iterator) and package in ("builtins", "itertools", "tensorflow")


def checked_source(source: Any, what: str) -> Any:
    """The source, with any `EachPass` outermost."""
    if isinstance(source, OwnRows) and isinstance(source.batches, EachPass):
        if takes_the_step(source.batches):
            return EachPass(lambda seed, step: OwnRows(source.batches.make(seed, step=step), source.load))
        return EachPass(lambda seed: OwnRows(source.batches.make(seed), source.load))
    _check(batches_of(source), what)
    return source


def batches_of(source: Any) -> Any:
    return source.batches if isinstance(source, OwnRows) else source


def _check(source: Any, what: str) -> None:
    if isinstance(source, Arrays | CachedPass | EachPass | NoData | tf.data.Dataset):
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
