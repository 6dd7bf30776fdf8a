"""Private names of `tf.lookup`."""

from typing import Any

import tensorflow as tf


def hash_table_of(vocabulary: tf.lookup.StaticVocabularyTable) -> Any:
    """None if it has only buckets."""
    return vocabulary._table


def refill(table: tf.lookup.StaticHashTable, keys: tf.Tensor, values: tf.Tensor) -> None:
    """TensorFlow fills a static table once, so it takes over the resource of a new one."""
    new = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), table.default_value)
    table._resource_handle = new.resource_handle
    table._initializer = table._track_trackable(new._initializer, "_initializer", overwrite=True)
