"""Private names for looking into a `tf.data` pipeline."""

from typing import Any

import tensorflow as tf


def dataset_is_endless(dataset: Any) -> bool:
    """Also sees through `filter`, `unbatch` and the like, after which the cardinality is unknown."""
    cardinality = dataset.cardinality()
    if cardinality != tf.data.UNKNOWN_CARDINALITY:
        return bool(cardinality == tf.data.INFINITE_CARDINALITY)
    inputs = dataset._inputs()
    can_cut = type(dataset).__name__ in ("_TakeDataset", "_TakeWhileDataset")
    return bool(inputs) and not can_cut and all(map(dataset_is_endless, inputs))


def cuts_after_a_shuffle(dataset: Any, *, is_rebuilt: bool, cuts: frozenset[str] = frozenset()) -> set[str]:
    """Which of "take" and "skip" the pipeline applies to an order that changes from pass to pass."""
    kind = type(dataset).__name__.strip("_").removesuffix("Dataset").lower()
    if kind == "shuffle" and (is_rebuilt or dataset._reshuffle_each_iteration) and cuts:
        return set(cuts)
    cuts = frozenset() if kind == "cache" and not is_rebuilt else cuts | ({kind} & {"take", "skip"})
    return {cut for each in dataset._inputs() for cut in cuts_after_a_shuffle(each, is_rebuilt=is_rebuilt, cuts=cuts)}
