"""A global batch, and each replica's share of it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.compat.functions import unconverted

_UNEQUAL_ROWS = "The rows to gather have another shape on each replica. Pad them to one shape."
_BYTES = [bytes([code]) for code in range(256)]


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


def sum_over_replicas(values: Any) -> Any:
    """One all-reduce for each dtype in the nest. None stays None."""
    if replica_count() == 1:
        return values
    flat = tf.nest.flatten(values)
    wide = {index: tf.cast(each, _reducible(each.dtype)) for index, each in enumerate(flat) if each is not None}
    for dtype in dict.fromkeys(each.dtype for each in wide.values()):
        alike = [index for index, each in wide.items() if each.dtype == dtype]
        sums = tf.distribute.get_replica_context().all_reduce("SUM", [wide[index] for index in alike])
        for index, total in zip(alike, sums, strict=True):
            flat[index] = tf.cast(total, flat[index].dtype)
    return tf.nest.pack_sequence_as(values, flat)


def row_count(batch: Any) -> Any:
    """The length of the batch's first array: a Python int where the graph knows it."""
    leaf = next(filter(_has_rows, tf.nest.flatten(batch)), None)
    return 1 if leaf is None else _rows(leaf)


def require_rows(batch: Any, purpose: str) -> None:
    if not any(map(_has_rows, tf.nest.flatten(batch))):
        raise StepkitError(f"A batch holds only scalars, so it cannot be split {purpose}. Batch the data.")


def part_of(batch: Any, index: Any, count: int, span: int = 1) -> Any:
    """Cuts each leaf along its first axis into `count` parts, as evenly as it goes, and takes `span` of them.

    A scalar goes into every part.
    """

    def cut(leaf: Any) -> Any:
        return rows_of(leaf, *(_boundary(_rows(leaf), each, count) for each in (index, index + span)))

    return tf.nest.map_structure(lambda leaf: cut(leaf) if _has_rows(leaf) else leaf, batch)


def rows_of(leaf: Any, begin: Any, end: Any) -> Any:
    if not _has_rows(leaf):
        return leaf
    if isinstance(leaf, tf.SparseTensor):
        first = tf.one_hot(0, leaf.shape.rank, dtype=tf.int64)
        size = first * tf.cast(end - begin, tf.int64) + (1 - first) * leaf.dense_shape
        return tf.sparse.slice(leaf, first * tf.cast(begin, tf.int64), size)
    return leaf[begin:end]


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


@unconverted
def gather(x: Any) -> Any:
    """The rows of `x` from all replicas, for a loss that couples examples. Gradients flow through it.

    Call it inside a step, on every replica. On one device it returns its argument.

    Args:
        x: This replica's rows: a tensor of any dtype, or a nest of them. The number of rows may differ between
            replicas, but not the shape of a row.

    Returns:
        The same structure, with the rows of the global batch in their order.

    Raises:
        StepkitError: On several replicas, `x` is a scalar.

    Example:
        >>> queries, keys = tf.ones([4, 8]), tf.ones([4, 8])  # This replica's.
        >>> tf.matmul(queries, stepkit.gather(keys), transpose_b=True).shape  # Each against the whole batch.
        TensorShape([4, 4])
    """
    return x if replica_count() == 1 else tf.nest.map_structure(_gather, x)


@unconverted
def share(x: Any) -> Any:
    """This replica's rows of a global batch: the reverse of `gather`.

    Call it inside a step. On one device it returns its argument.

    Args:
        x: A tensor, or a nest of them, with one row for each example of the global batch. Scalars stay as they are.

    Returns:
        The same structure, cut as the batch itself was.

    Example:
        >>> all_keys = stepkit.gather(tf.ones([4, 8]))
        >>> stepkit.share(tf.range(len(all_keys))).numpy().tolist()  # Where this replica's keys stand among them.
        [0, 1, 2, 3]
    """
    replicas = replica_count()
    return x if replicas == 1 else part_of(x, tf.distribute.get_replica_context().replica_id_in_sync_group, replicas)


def _reducible(dtype: tf.DType) -> tf.DType:
    """A GPU's all-reduce refuses int32 and bfloat16, and float16 would overflow."""
    if dtype.is_floating:
        return dtype if dtype == tf.float64 else tf.float32
    return dtype if dtype.is_complex else tf.int64


def _gather(x: Any) -> tf.Tensor:
    if (x := tf.convert_to_tensor(x)).shape.rank == 0:
        raise StepkitError("stepkit.gather was given a scalar, which has no rows. Give it x[None] for one a replica.")
    if x.dtype == tf.string:
        return _gather_strings(x)
    if x.dtype.is_complex:
        return tf.complex(_gather(tf.math.real(x)), _gather(tf.math.imag(x)))
    wide = tf.float32 if x.dtype.size < 4 else _reducible(x.dtype)  # It holds the narrow types exactly.
    return tf.cast(_gather_numbers(tf.cast(x, wide)), x.dtype)


def _gather_strings(x: tf.Tensor) -> tf.Tensor:
    """As their lengths and their bytes."""
    lengths = _gather(tf.strings.length(x))
    codes = _gather(tf.io.decode_raw(tf.strings.reduce_join(tf.reshape(x, [-1])), tf.uint8))
    characters, count = tf.gather(tf.constant(_BYTES), tf.cast(codes, tf.int32)), tf.size(lengths)
    owners = tf.repeat(tf.range(count), tf.reshape(lengths, [-1]))
    strings = tf.strings.unsorted_segment_join(characters, owners, count)
    return tf.ensure_shape(tf.reshape(strings, tf.shape(lengths)), lengths.shape)


def _gather_numbers(x: tf.Tensor) -> tf.Tensor:
    """As a sum of padded shares. TensorFlow's all-gather takes five dtypes, and its gradient assumes equal shares."""
    replica = tf.distribute.get_replica_context().replica_id_in_sync_group
    own = tf.one_hot(replica, replica_count(), dtype=tf.int64)[:, None] * tf.shape(x, tf.int64)
    shapes = tf.cast(sum_over_replicas(own), tf.int32)
    sizes = tf.reduce_prod(shapes, axis=1)
    # To add 0.0 would turn -0.0 into it. It is an array, since TensorFlow's cache of scalars takes the two for one.
    nothing = tf.constant(np.array(-0.0, x.dtype.as_numpy_dtype))
    before, after = (tf.fill([tf.reduce_sum(each)], nothing) for each in (sizes[:replica], sizes[replica + 1 :]))
    flat = sum_over_replicas(tf.concat([before, tf.reshape(x, [-1]), after], 0))
    if not tf.executing_eagerly() and x.shape[1:].is_fully_defined():
        return tf.reshape(flat, [tf.reduce_sum(shapes[:, 0]), *x.shape[1:]])
    joined = tf.reshape(flat, _joined_shape(shapes))
    return joined if tf.executing_eagerly() else tf.ensure_shape(joined, tf.TensorShape([None]) + x.shape[1:])


def _joined_shape(shapes: tf.Tensor) -> tf.Tensor:
    """An empty share has no say in the shape of a row: padded to its longest, it has a length of 0."""
    rows, of_a_row = shapes[:, :1], shapes[:, 1:]
    common = tf.reduce_max(of_a_row * tf.cast((rows > 0) | (tf.reduce_sum(rows) == 0), tf.int32), axis=0)
    with tf.control_dependencies([tf.Assert(tf.reduce_all((of_a_row == common) | (rows == 0)), [_UNEQUAL_ROWS])]):
        return tf.concat([tf.reduce_sum(rows, axis=0), common], axis=0)


def _has_rows(leaf: Any) -> bool:
    shape = getattr(leaf, "shape", None)
    return shape is not None and tf.TensorShape(shape).rank != 0


def _rows(leaf: Any) -> Any:
    if (rows := tf.TensorShape(leaf.shape)[0]) is not None:
        return rows
    return leaf.nrows(out_type=tf.int32) if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0]


def _boundary(rows: Any, index: Any, count: int) -> Any:
    least = min if isinstance(rows, int) and isinstance(index, int) else tf.minimum
    return index * (rows // count) + least(index, rows % count)
