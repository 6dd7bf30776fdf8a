"""The content of `tf.lookup` tables, which is in no variable."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from stepkit.compat.in_tensorflow import tf_tables

MUTABLE_TYPES = (tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)
TABLE_TYPES = (tf.lookup.StaticHashTable, *MUTABLE_TYPES)


class Content(NamedTuple):
    keys: np.ndarray
    values: np.ndarray


def table_in(value: Any) -> Any:
    """The table that it is or wraps, or None."""
    table = tf_tables.hash_table_of(value) if isinstance(value, tf.lookup.StaticVocabularyTable) else value
    return table if isinstance(table, TABLE_TYPES) else None


def read_content(table: Any) -> Content:
    """A copy, since a `DenseHashTable` exports the very buckets that it goes on to change."""
    keys, values = (each.numpy() for each in table.export())
    if isinstance(table, tf.lookup.experimental.DenseHashTable):
        return Content(keys, values)
    order = np.argsort(keys, kind="stable")  # TensorFlow's own order differs between processes.
    return Content(keys[order], values[order])


def fits(table: Any, content: Content) -> bool:
    """Whether it came from a table of this kind."""
    pairs = zip(read_content(table), content, strict=True)
    return all((own.dtype, own.shape[1:]) == (other.dtype, other.shape[1:]) for own, other in pairs)


def write_content(table: Any, content: Content) -> bool:
    """Whether a graph that was traced before is now stale."""
    keys, values = (
        tf.constant(content.keys.copy(), table.key_dtype),
        tf.constant(content.values.copy(), table.value_dtype),
    )
    if isinstance(table, MUTABLE_TYPES):
        tf.raw_ops.LookupTableImportV2(table_handle=table.resource_handle, keys=keys, values=values)
        return False
    if all(map(np.array_equal, read_content(table), content)):
        return False
    tf_tables.refill(table, keys, values)
    return True


def snapshot_of_tables(tables: Iterable[Any]) -> Callable[[], None]:
    contents = {id(each): (each, read_content(each)) for each in tables if isinstance(each, MUTABLE_TYPES)}

    def undo() -> None:
        for table, content in contents.values():
            write_content(table, content)

    return undo
