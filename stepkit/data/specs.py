"""The shapes that batches are traced for, and their form in a checkpoint."""

import collections
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from stepkit.base.errors import StepkitError, kind_of


class Specs:
    """The first shape is traced exactly, and so is a short last batch. After that, what varies is left open.

    A graph's rounding can depend on the shapes that it knows, so a resumed run starts from the saved list.
    """

    def __init__(self) -> None:
        self.known: list[Any] = []
        self.compiled_shapes: list[int] = []  # Those that XLA has taken, of the shapes that an open spec lets in.

    def index_for(self, spec: Any) -> int:
        for index, known in enumerate(self.known):
            if spec == known or _widened(known, spec) == known:
                return index
        is_short_batch = len(self.known) == 1 and _any_rows(spec) == _any_rows(self.known[0])
        for known in [] if is_short_batch else self.known:
            spec = _widened(known, spec)
        self.known.append(spec)
        return len(self.known) - 1

    def resume(self, saved: list[Any], sample: Any) -> None:
        """Takes over the saved list, unless batches like `sample` no longer fit it."""
        known = [decode_spec(each) for each in saved]
        if known and _common(known[0], sample) is not None:
            self.known = [tf.nest.pack_sequence_as(sample, tf.nest.flatten(each)) for each in known]


def _common(first: Any, second: Any) -> list[Any] | None:
    """The leaves of the narrowest spec that fits both, if there is one."""
    try:
        tf.nest.assert_same_structure(first, second, check_types=False)
    except (TypeError, ValueError):
        return None
    leaves = []
    for one, other in zip(tf.nest.flatten(first), tf.nest.flatten(second), strict=True):
        both = None if one is None or other is None else one.most_specific_common_supertype([other])
        if both is None and (one is not None or other is not None):
            return None
        leaves.append(both)
    return leaves


def _widened(known: Any, spec: Any) -> Any:
    if (leaves := _common(known, spec)) is None:
        raise StepkitError(
            f"Batches may differ in shape, but not in structure or dtype. An earlier one was {_describe(known)}, "
            f"and this one is {_describe(spec)}. Make them alike."
        )
    return tf.nest.pack_sequence_as(known, leaves)


def _any_rows(spec: Any) -> list[Any]:
    return [leaf and leaf.shape.rank and leaf.shape[1:].as_list() for leaf in tf.nest.flatten(spec)]


def _describe(spec: Any) -> str:
    return str(tf.nest.map_structure(lambda leaf: leaf and f"{leaf.dtype.name}{leaf.shape}", spec)).replace("'", "")


def with_few_rows_open(spec: Any, least: int) -> Any:
    """The spec, with the first axis unknown where it is shorter than `least`."""

    def opened(leaf: Any) -> Any:
        rows = leaf.shape[0] if isinstance(leaf, tf.TensorSpec) and leaf.shape.rank else None
        return leaf if rows is None or rows >= least else tf.TensorSpec([None, *leaf.shape[1:]], leaf.dtype)

    return tf.nest.map_structure(opened, spec)


def blank_batch(spec: Any) -> Any:
    """Zeros that fit a spec."""

    def blank(leaf: Any) -> Any:
        zeros = tf.zeros([2 if size is None else size for size in leaf.shape] if leaf.shape.rank else [], leaf.dtype)
        if isinstance(leaf, tf.RaggedTensorSpec):
            return tf.RaggedTensor.from_tensor(zeros, ragged_rank=leaf.ragged_rank)
        return tf.sparse.from_dense(zeros) if isinstance(leaf, tf.SparseTensorSpec) else zeros

    return tf.nest.map_structure(lambda leaf: leaf and blank(leaf), spec)


def encode_spec(spec: Any) -> Any:
    if spec is None:
        return None
    if isinstance(spec, Mapping):
        return {"dict": [[key if isinstance(key, int) else str(key), encode_spec(spec[key])] for key in spec]}
    if isinstance(spec, tuple | list):
        kind = "list" if isinstance(spec, list) else "tuple"
        return {kind: list(map(encode_spec, spec)), "fields": getattr(spec, "_fields", None)}
    if not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec):
        raise StepkitError(
            f"A batch holds {kind_of(spec)}. Batches are tuples, lists and dicts of dense, ragged or sparse tensors."
        )
    leaf = {"shape": None if spec.shape.rank is None else spec.shape.as_list(), "dtype": spec.dtype.name}
    if isinstance(spec, tf.RaggedTensorSpec):
        return {
            "ragged": {
                **leaf,
                "ragged_rank": spec.ragged_rank,
                "row_splits_dtype": spec.row_splits_dtype.name,
            }
        }
    return {"sparse" if isinstance(spec, tf.SparseTensorSpec) else "dense": leaf}


def decode_spec(saved: Any) -> Any:
    match saved:
        case {"dict": items}:
            return {key: decode_spec(item) for key, item in items}
        case {"list": items}:
            return list(map(decode_spec, items))
        case {"tuple": items, "fields": None}:
            return tuple(map(decode_spec, items))
        case {"tuple": items, "fields": fields}:
            return collections.namedtuple("Batch", fields)(*map(decode_spec, items))
        case {"dense": leaf}:
            return tf.TensorSpec(**leaf)
        case {"ragged": leaf}:
            return tf.RaggedTensorSpec(**leaf)
        case {"sparse": leaf}:
            return tf.SparseTensorSpec(**leaf)
    return None
