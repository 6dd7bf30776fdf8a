"""Private names for looking into a `tf.data` pipeline."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf


def stages(dataset: Any) -> Iterator[Any]:
    """The dataset and all that it reads from, once for each time that it is read."""
    yield dataset
    for each in dataset._inputs():
        yield from stages(each)


def stage_kind(stage: Any) -> str:
    """Such as "Shuffle" or "TakeWhile"."""
    return type(stage).__name__.strip("_").removesuffix("Dataset")


def stages_of_kind(dataset: Any, *kinds: str) -> list[Any]:
    return [each for each in stages(dataset) if stage_kind(each) in kinds]


def dataset_is_endless(dataset: Any) -> bool:
    """Also sees through `filter`, `unbatch` and the like, after which the cardinality is unknown."""
    cardinality = dataset.cardinality()
    if cardinality != tf.data.UNKNOWN_CARDINALITY:
        return bool(cardinality == tf.data.INFINITE_CARDINALITY)
    inputs = dataset._inputs()
    can_cut = stage_kind(dataset) in ("Take", "TakeWhile")
    return bool(inputs) and not can_cut and all(map(dataset_is_endless, inputs))


def cuts_after_a_shuffle(dataset: Any, *, is_rebuilt: bool, cuts: frozenset[str] = frozenset()) -> set[str]:
    """Which of "take" and "skip" the pipeline applies to an order that changes from pass to pass."""
    kind = stage_kind(dataset).lower()
    if kind == "shuffle" and (is_rebuilt or dataset._reshuffle_each_iteration) and cuts:
        return set(cuts)
    cuts = frozenset() if kind == "cache" and not is_rebuilt else cuts | ({kind} & {"take", "skip"})
    return {cut for each in dataset._inputs() for cut in cuts_after_a_shuffle(each, is_rebuilt=is_rebuilt, cuts=cuts)}


def ends_in_batches(dataset: Any) -> bool:
    """Whether its elements are straight from `batch`, so that all but the last have one size."""
    kind = stage_kind(dataset)
    if kind in ("Prefetch", "Options", "Cache", "Take", "Skip", "Repeat", "Shuffle"):
        return ends_in_batches(dataset._inputs()[0])
    return kind in ("Batch", "ParallelBatch")
