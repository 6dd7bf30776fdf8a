"""Finds the row of a batch that spoils a step. A NaN that the step masks out is not to blame, so each is tried."""

import bisect
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from stepkit.base.errors import shown


class Culprit(NamedTuple):
    key: str  # As code would reach it: batch['x'].
    row: int | None  # A scalar has none.
    value: float


class _Leaf:
    def __init__(self, leaf: Any) -> None:
        self._leaf = leaf
        self.values, self._rows = _values_and_rows(leaf)
        is_floating = leaf is not None and self.values.dtype.kind not in "USO" and _is_floating(self.values)
        self._is_bad = ~np.isfinite(self.values) if is_floating else np.zeros(self.values.shape, bool)

    def bad_rows(self) -> list[int]:
        return np.unique(self._rows[self._is_bad]).tolist()

    def bad_value(self, row: int) -> float:
        return float(self.values[self._is_bad & (self._rows == row)][0])

    def mended(self, but_for: list[int]) -> Any:
        """With one of its ordinary values for each that is not finite, except in those rows."""
        if not self._is_bad.any():
            return self._leaf
        ordinary = np.sort(self.values[~self._is_bad])
        values = self.values.copy()
        values[self._is_bad & ~np.isin(self._rows, but_for)] = ordinary[ordinary.size // 2] if ordinary.size else 1
        if isinstance(self._leaf, tf.RaggedTensor):
            return self._leaf.with_flat_values(values)
        return self._leaf.with_values(values) if isinstance(self._leaf, tf.SparseTensor) else values


def culprit_in(batch: Any, spoils: Callable[[Any], bool]) -> Culprit | None:
    """Of a batch that `spoils` the step. None if the step goes wrong with finite values too."""
    leaves = list(map(_Leaf, tf.nest.flatten(batch)))
    suspects = [(index, row) for index, leaf in enumerate(leaves) for row in leaf.bad_rows()]

    def spoils_with(count: int) -> bool:
        kept = ([row for its, row in suspects[:count] if its == index] for index in range(len(leaves)))
        return spoils(tf.nest.pack_sequence_as(batch, list(map(_Leaf.mended, leaves, kept))))

    if not suspects or spoils_with(0):
        return None
    index, row = suspects[bisect.bisect_left(range(1, len(suspects)), True, key=spoils_with)]
    return Culprit(_key_of(batch, index), row if leaves[index].values.ndim else None, leaves[index].bad_value(row))


def _key_of(batch: Any, index: int) -> str:
    numbered = tf.nest.pack_sequence_as(batch, range(len(tf.nest.flatten(batch))))
    path = next(path for path, number in keras.tree.flatten_with_path(numbered) if number == index)
    return "batch" + "".join(f"[{shown(each)}]" for each in path)


def _values_and_rows(leaf: Any) -> tuple[np.ndarray, np.ndarray]:
    """Its numbers, and the row of each."""
    if isinstance(leaf, tf.SparseTensor):
        return leaf.values.numpy(), leaf.indices.numpy()[:, 0]
    values = np.asarray(leaf.flat_values if isinstance(leaf, tf.RaggedTensor) else leaf)
    rows = np.arange(len(values) if values.ndim else 1)
    for parents in reversed(leaf.nested_value_rowids()) if isinstance(leaf, tf.RaggedTensor) else ():
        rows = parents.numpy()[rows]
    return values, np.broadcast_to(rows.reshape([-1, *[1] * values.ndim][: values.ndim]), values.shape)


def _is_floating(values: np.ndarray) -> bool:
    """NumPy does not count bfloat16."""
    return bool(tf.as_dtype(values.dtype).is_floating)
