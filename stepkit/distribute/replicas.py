"""A global batch, and each replica's share of it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.compat.functions import shadowed, unconverted

_is_apart = ContextVar("is_apart", default=False)


@dataclass(frozen=True)
class ReplicaRange:
    """A worker's replicas: `span` of the `count` that there are, from `first` on."""

    first: int = 0
    count: int = 1
    span: int = 1


def replica_count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def local_replicas(strategy: tf.distribute.Strategy) -> ReplicaRange:
    """The replicas in this process."""
    ids = strategy.experimental_distribute_values_from_function(lambda context: context.replica_id_in_sync_group)
    local = strategy.experimental_local_results(ids)
    return ReplicaRange(int(local[0]), strategy.num_replicas_in_sync, len(local))


def spans_workers(strategy: tf.distribute.Strategy) -> bool:
    return local_replicas(strategy).span < strategy.num_replicas_in_sync


def replicas_holding(variable: tf.Variable) -> ReplicaRange:
    is_distributed = isinstance(variable, tf.distribute.DistributedValues)
    return local_replicas(variable.distribute_strategy) if is_distributed else ReplicaRange()


@contextmanager
def working_apart() -> Iterator[None]:
    """For a trial: this replica makes no all-reduce, in which the others would hang if it ran out of memory."""
    token = _is_apart.set(True)
    try:
        yield
    finally:
        _is_apart.reset(token)


def is_apart() -> bool:
    return _is_apart.get()


def sum_over_replicas(values: Any) -> Any:
    """One all-reduce for each dtype in the nest. None stays None."""
    if replica_count() == 1 or is_apart():
        return values
    flat = tf.nest.flatten(values)
    wide = {index: tf.cast(each, reducible(each.dtype)) for index, each in enumerate(flat) if each is not None}
    for dtype in dict.fromkeys(each.dtype for each in wide.values()):
        alike = [index for index, each in wide.items() if each.dtype == dtype]
        sums = tf.distribute.get_replica_context().all_reduce("SUM", [wide[index] for index in alike])
        for index, total in zip(alike, sums, strict=True):
            flat[index] = tf.cast(total, flat[index].dtype)
    return tf.nest.pack_sequence_as(values, flat)


def noting_meetings(note: Callable[[], None]) -> AbstractContextManager[None]:
    """Calls `note` whenever this replica waits for the others, which it cannot do in a loop."""
    if not tf.distribute.has_strategy():
        return nullcontext()

    def noting(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        note()
        return method(*args, **kwargs)

    context = tf.distribute.get_replica_context()
    methods = {name: getattr(context, name) for name in ("merge_call", "all_reduce", "all_gather")}
    return shadowed(context, {name: functools.partial(unconverted(noting), each) for name, each in methods.items()})


def row_count(batch: Any) -> Any:
    """The length of the batch's first array: a Python int where the graph knows it."""
    leaf = next(filter(has_rows, tf.nest.flatten(batch)), None)
    return 1 if leaf is None else _rows(leaf)


def require_rows(batch: Any, purpose: str) -> None:
    if not any(map(has_rows, tf.nest.flatten(batch))):
        raise StepkitError(f"A batch holds only scalars, so it cannot be split {purpose}. Batch the data.")


def part_of(batch: Any, index: Any, count: int, span: int = 1) -> Any:
    """Cuts each leaf along its first axis into `count` parts, as evenly as it goes, and takes `span` of them.

    A scalar goes into every part.
    """

    def cut(leaf: Any) -> Any:
        return rows_of(leaf, *(_boundary(_rows(leaf), each, count) for each in (index, index + span)))

    return tf.nest.map_structure(lambda leaf: cut(leaf) if has_rows(leaf) else leaf, batch)


def rows_of(leaf: Any, begin: Any, end: Any) -> Any:
    if not has_rows(leaf):
        return leaf
    if isinstance(leaf, tf.SparseTensor):
        first = tf.one_hot(0, leaf.shape.rank, dtype=tf.int64)
        size = first * tf.cast(end - begin, tf.int64) + (1 - first) * leaf.dense_shape
        return tf.sparse.slice(leaf, first * tf.cast(begin, tf.int64), size)
    return leaf[begin:end]


def first_rows(batch: Any, count: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: rows_of(leaf, 0, count), batch)


def split(strategy: tf.distribute.Strategy, batch: Any, *, is_own_rows: bool) -> Any:
    """Each local replica's share of a global batch, or of a batch that holds only this worker's rows."""
    if strategy.num_replicas_in_sync == 1 or batch is None:
        return batch
    require_rows(batch, "over devices")
    replica_range = local_replicas(strategy)
    first, count = (replica_range.first, replica_range.span) if is_own_rows else (0, replica_range.count)
    return strategy.experimental_distribute_values_from_function(
        lambda context: part_of(batch, context.replica_id_in_sync_group - first, count)
    )


def reducible(dtype: tf.DType) -> tf.DType:
    """A GPU's all-reduce refuses int32 and bfloat16, and float16 would overflow."""
    if dtype.is_floating:
        return dtype if dtype == tf.float64 else tf.float32
    return dtype if dtype.is_complex else tf.int64


def has_rows(leaf: Any) -> bool:
    shape = getattr(leaf, "shape", None)
    return shape is not None and tf.TensorShape(shape).rank != 0


def _rows(leaf: Any) -> Any:
    if (rows := tf.TensorShape(leaf.shape)[0]) is not None:
        return rows
    return leaf.nrows(out_type=tf.int32) if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0]


def _boundary(rows: Any, index: Any, count: int) -> Any:
    least = min if isinstance(rows, int) and isinstance(index, int) else tf.minimum
    return index * (rows // count) + least(index, rows % count)
