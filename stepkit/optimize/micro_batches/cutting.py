"""Cuts a share so that a loop meets pieces of one size, as XLA needs: the first, the long ones, the short ones."""

from typing import Any, NamedTuple

import tensorflow as tf

from stepkit.distribute.replicas import has_rows, row_count, rows_of


class Stretch(NamedTuple):
    """Consecutive pieces of one size. Its ends are tensors where the number of rows is open."""

    start: Any
    stop: Any
    is_long: bool


def cuts_alike(batch: Any, count: int) -> bool:
    """Whether the long pieces of all arrays end at one place. Those of unpaired data may not."""
    return len({rows % count for rows in _lengths(batch) if isinstance(rows, int)}) < 2


def stretches(batch: Any, count: int) -> list[Stretch]:
    """All pieces but the first."""
    turn = _turn(batch, count)
    both = [Stretch(1, turn, is_long=True), Stretch(turn, count, is_long=False)]
    return [each for each in both if not isinstance(turn, int) or each.start < each.stop]


def piece_of(batch: Any, index: Any, count: int, is_long: bool | None = None) -> Any:
    """As `part_of`. For an index that is a tensor, say whether the piece `is_long`."""
    turn = _turn(batch, count)

    def cut(leaf: Any) -> Any:
        rows = row_count(leaf)
        short, extra = rows // count, _as_number(rows % count >= turn)

        def end_of(index: Any) -> Any:
            """Counted from the last row, so that the first piece takes what an array of another length has over."""
            long_ones_left = turn - 1 - index
            return rows - (count - 1 - index) * short - extra * long_ones_left * _as_number(long_ones_left > 0)

        if isinstance(index, int):
            return rows_of(leaf, end_of(index - 1) if index else 0, end_of(index))
        return _rows_from(leaf, end_of(index - 1), short + extra if is_long else short)

    return tf.nest.map_structure(lambda leaf: cut(leaf) if has_rows(leaf) else leaf, batch)


def _lengths(batch: Any) -> list[Any]:
    return [row_count(leaf) for leaf in tf.nest.flatten(batch) if has_rows(leaf)]


def _turn(batch: Any, count: int) -> Any:
    """The index of the first short piece after the first piece."""
    lengths = _lengths(batch)
    rows = next((each for each in lengths if isinstance(each, int)), lengths[0])
    return max(1, rows % count) if isinstance(rows, int) else tf.maximum(1, rows % count)


def _as_number(flag: Any) -> Any:
    return tf.cast(flag, tf.int32) if tf.is_tensor(flag) else int(flag)


def _rows_from(leaf: Any, begin: tf.Tensor, size: Any) -> Any:
    """With all that is known of its shape, which a slice between two tensors would lose."""
    known = size if isinstance(size, int) else None
    if isinstance(leaf, tf.RaggedTensor):
        piece = leaf[begin : begin + size]
        piece.row_splits.set_shape([None if known is None else known + 1])
        return piece
    if isinstance(leaf, tf.SparseTensor) or (leaf := tf.convert_to_tensor(leaf)).shape.rank is None:
        return rows_of(leaf, begin, begin + size)
    others = [tf.shape(leaf)[axis] if each is None else each for axis, each in enumerate(leaf.shape) if axis]
    piece = tf.slice(leaf, [begin, *[0] * len(others)], [size, *others])
    return tf.ensure_shape(piece, [known, *leaf.shape[1:]])
