"""A global batch, and each replica's share of it."""

from typing import Any

import tensorflow as tf

from stepkit.base.errors import StepkitError


def replica_count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def sum_over_replicas(values: Any) -> Any:
    if replica_count() == 1:
        return values
    return tf.distribute.get_replica_context().all_reduce("SUM", values)


def row_count(batch: Any) -> Any:
    """The length of the batch's first array: a Python int where the graph knows it."""
    leaf = next(filter(_has_rows, tf.nest.flatten(batch)), None)
    return 1 if leaf is None else _rows(leaf)


def split(strategy: tf.distribute.Strategy, batch: Any) -> Any:
    """Cuts each leaf along its first axis, as evenly as it goes. A scalar goes to every replica."""
    replicas = strategy.num_replicas_in_sync
    if replicas == 1:
        return batch
    if not any(map(_has_rows, tf.nest.flatten(batch))):
        raise StepkitError("A batch holds only scalars, so it cannot be split over devices. Batch the data.")

    def share_of(context: Any) -> Any:
        replica = context.replica_id_in_sync_group
        return tf.nest.map_structure(lambda leaf: _share(leaf, replica, replicas), batch)

    return strategy.experimental_distribute_values_from_function(share_of)


@tf.autograph.experimental.do_not_convert
def gather(x: Any) -> Any:
    """The rows of `x` from all replicas, in the order of the global batch. Gradients flow through it."""
    return x if replica_count() == 1 else tf.nest.map_structure(_gather, x)


@tf.autograph.experimental.do_not_convert
def share(x: Any) -> Any:
    """This replica's rows of a global batch."""
    replicas = replica_count()
    if replicas == 1:
        return x
    replica = tf.distribute.get_replica_context().replica_id_in_sync_group
    return tf.nest.map_structure(lambda leaf: _share(leaf, replica, replicas), x)


def _gather(x: Any) -> Any:
    context = tf.distribute.get_replica_context()
    x = tf.convert_to_tensor(x)
    if not x.dtype.is_floating:
        return context.all_gather(x, axis=0)
    # The gradient of all_gather assumes equal shares. That of a sum of padded shares does not.
    replica = context.replica_id_in_sync_group
    counts = tf.cast(sum_over_replicas(tf.one_hot(replica, replica_count()) * tf.cast(_rows(x), "float32")), "int32")
    around = [tf.reduce_sum(counts[:replica]), tf.reduce_sum(counts[replica + 1 :])]
    return sum_over_replicas(tf.pad(x, [around, *[[0, 0]] * (x.shape.rank - 1)]))


def _has_rows(leaf: Any) -> bool:
    shape = getattr(leaf, "shape", None)
    return shape is not None and tf.TensorShape(shape).rank != 0


def _rows(leaf: Any) -> Any:
    if (rows := tf.TensorShape(leaf.shape)[0]) is not None:
        return rows
    return leaf.nrows(out_type=tf.int32) if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0]


def _share(leaf: Any, replica: Any, replicas: int) -> Any:
    if not _has_rows(leaf):
        return leaf
    rows = _rows(leaf)
    least = min if isinstance(rows, int) and isinstance(replica, int) else tf.minimum
    begin, end = (index * (rows // replicas) + least(index, rows % replicas) for index in (replica, replica + 1))
    if isinstance(leaf, tf.SparseTensor):
        first = tf.one_hot(0, leaf.shape.rank, dtype=tf.int64)
        size = first * tf.cast(end - begin, tf.int64) + (1 - first) * leaf.dense_shape
        return tf.sparse.slice(leaf, first * tf.cast(begin, tf.int64), size)
    return leaf[begin:end]
