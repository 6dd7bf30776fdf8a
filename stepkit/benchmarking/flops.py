"""The FLOPs of a step: those of its matrix products and convolutions, forward and backward, on all replicas."""

import functools
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import tensorflow as tf

from stepkit.benchmarking.graphs.counter import Counter
from stepkit.benchmarking.graphs.counter import Uncountable as Uncountable
from stepkit.data.batches import components
from stepkit.plans.tracing.traced import TracedStep
from stepkit.plans.variants import Fork

_counter_for = functools.lru_cache(maxsize=16)(Counter)


def flops_of(traced: TracedStep, batch: Any) -> float:
    """The mean over the variants of `every`, for a real batch. It runs each once, and undoes that.

    Raises `Uncountable` where the count is not the same for every step on such a batch, or cannot be seen.
    """
    arguments, undo = list(map(tf.convert_to_tensor, components(batch))), traced.snapshot()
    try:
        return float(sum(share * _counter_for(each.function).run(arguments) for each, share in _shares(traced._tree)))
    finally:
        undo()


def _shares(tree: Any, stride: int = 1, not_due: tuple[int, ...] = ()) -> Iterator[tuple[Any, Fraction]]:
    """Each variant with its share of the steps: those that `stride` divides, and none of `not_due`."""
    if isinstance(tree, Fork):
        yield from _shares(tree.when_due, math.lcm(stride, tree.period), not_due)
        yield from _shares(tree.otherwise, stride, (*not_due, tree.period))
        return
    subsets = (each for size in range(len(not_due) + 1) for each in itertools.combinations(not_due, size))
    yield tree, sum((Fraction((-1) ** len(each), math.lcm(stride, *each)) for each in subsets), Fraction())
