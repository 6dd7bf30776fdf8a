"""Batches on the host, as NumPy arrays or ragged and sparse tensors, and the feeds that hold several."""

import hashlib
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.base.errors import StepkitError, kind_of

# Enough steps to hide the cost of a call, and little enough to stay near the processor's cache.
FEED_BYTES = 8 * 2**20

COMPOSITES = (tf.RaggedTensor, tf.SparseTensor)


@dataclass(frozen=True)
class StackedFeed:
    """Consecutive batches of one shape, stacked along a new first axis. A graph takes it as an argument."""

    spec: Any  # Of one batch.
    stacks: list[Any]  # One for each of `components(batch)`.
    steps: int

    @property
    def size(self) -> int:
        """In bytes, with a pointer for each string."""
        return sum(
            each.nbytes if isinstance(each, np.ndarray) else each.shape.num_elements() * each.dtype.size
            for each in self.stacks
        )


@dataclass(frozen=True)
class DeviceFeed:
    """Consecutive batches, as row numbers into arrays that stay on the device."""

    spec: Any  # Of one batch.
    arrays: list[tf.Tensor]  # One for each of `components(batch)`.
    order: tf.Tensor  # The rows of each full batch of the pass.
    first: int
    steps: int


def feed_of_one(batch: Any) -> StackedFeed:
    return StackedFeed(spec_of(batch), [np.asarray(each)[None] for each in components(batch)], 1)


def staged(feed: StackedFeed, device: str | None) -> StackedFeed:
    """As tensors on the device, while the feed before it still runs. Text and int32 stay on the host."""
    stacks = list(map(tf.convert_to_tensor, feed.stacks, [each.dtype for each in components(feed.spec)]))
    if device is not None:
        with tf.device(device):
            stacks = [each if each.dtype in (tf.string, tf.int32) else tf.identity(each) for each in stacks]
    return StackedFeed(feed.spec, stacks, feed.steps)


def on_host(batch: Any, *, copy: bool) -> Any:
    """The same nest with arrays for leaves. A list of plain numbers or strings is one leaf."""
    if isinstance(batch, Mapping):
        return {key: on_host(value, copy=copy) for key, value in batch.items()}
    if isinstance(batch, tuple):
        items = [on_host(value, copy=copy) for value in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else tuple(items)
    if isinstance(batch, list) and not _is_plain_list(batch):
        return [on_host(value, copy=copy) for value in batch]
    if batch is None or isinstance(batch, COMPOSITES):
        return batch
    return _array(batch, copy)


def spec_of(batch: Any) -> Any:
    return tf.nest.map_structure(_leaf_spec, batch)


def components(batch: Any) -> list[Any]:
    """The dense tensors that make up a batch, or their specs if it is given a spec."""
    return [leaf for leaf in tf.nest.flatten(batch, expand_composites=True) if leaf is not None]


def from_components(spec: Any, tensors: list[Any]) -> Any:
    remaining = iter(tensors)
    flat = [None if leaf is None else next(remaining) for leaf in tf.nest.flatten(spec, expand_composites=True)]
    return tf.nest.pack_sequence_as(spec, flat, expand_composites=True)


def as_tensors(batch: Any) -> Any:
    return tf.nest.map_structure(lambda x: tf.convert_to_tensor(x) if isinstance(x, np.ndarray) else x, batch)


def fingerprint(batch: Any) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for component in map(np.asarray, components(batch)):
        digest.update(repr(component.tolist()).encode() if component.dtype == object else component.tobytes())
    return digest.hexdigest()


def _is_plain_list(value: Any) -> bool:
    """Whether it holds only numbers, or only strings: NumPy would turn the numbers of a mix into text."""
    leaves = tf.nest.flatten(value) if _is_all_lists(value) else [None]
    return any(all(isinstance(leaf, kind) for leaf in leaves) for kind in (numbers.Number | np.bool_, str | bytes))


def _is_all_lists(value: Any) -> bool:
    return all(map(_is_all_lists, value)) if isinstance(value, list) else not tf.nest.is_nested(value)


def _array(leaf: Any, copy: bool) -> np.ndarray:
    try:
        array = np.asarray(leaf)
    except ValueError:
        raise StepkitError(
            "The data holds a list whose rows differ in length. Pad them, or use tf.ragged.constant."
        ) from None
    is_text = array.dtype.kind in "US" or (
        array.dtype == object and all(isinstance(item, str | bytes) for item in array.flat)
    )
    if array.dtype.kind in "OMm" and not is_text:
        raise StepkitError(
            f"The data holds {kind_of(leaf)} of {array.dtype} values, which cannot become a tensor. Use arrays "
            "of numbers or of strings with no gaps, and tf.ragged.constant for rows that differ in length."
        )
    if array.dtype == np.float64 and isinstance(leaf, list | float) and not isinstance(leaf, np.generic):
        return array.astype(np.float32)  # As TensorFlow reads Python's floats.
    return array.copy() if copy else array


def _leaf_spec(leaf: Any) -> Any:
    if leaf is None:
        return None
    if isinstance(leaf, np.ndarray):
        return tf.TensorSpec(leaf.shape, tf.string if leaf.dtype.kind in "USO" else leaf.dtype.type)
    if isinstance(leaf, tf.RaggedTensor):
        # Rows that happen to be equally long in one batch must not fix a length in the graph.
        return tf.RaggedTensorSpec(leaf.shape, leaf.dtype, leaf.ragged_rank, leaf.row_splits.dtype)
    return tf.type_spec_from_value(leaf)
