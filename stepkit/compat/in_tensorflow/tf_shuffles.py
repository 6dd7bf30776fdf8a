"""Private names to rewind a shuffle, and to save its place.

Each iterator draws its order from seeds that the dataset keeps count of.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import tensor_pb2
from tensorflow.python.framework import ops

from stepkit.compat.in_tensorflow.tf_data import stages_of_kind
from stepkit.compat.versions import UnsupportedVersion

_FIRST_SEED = "_stepkit_first_seed"
_PLACE = "Iterator::Root::Shuffle"
_COUNT = "epoch_num_random_samples"
_SEEDS_A_TURN = 2
_FIRST_FIELD = b"\n\x14tensorflow::Iterator"  # Of a saved part, after its length.


def with_shuffles_rewound(make: Callable[[], Any], seed: int) -> Any:
    """What `make` gives. Shuffles in it that are older than this call forget how often they were read.

    Under another seed than their first, as in a second `fit` of one model, they give other orders.
    """
    now, source = ops.uid(), make()
    for shuffle in stages_of_kind(source, "Shuffle") if isinstance(source, tf.data.Dataset) else ():
        if shuffle._variant_tensor._id < now:
            is_first = vars(shuffle).setdefault(_FIRST_SEED, seed) == seed
            _set_draws(shuffle, 0 if is_first else (1 + seed % 1021) << 12)  # TensorFlow makes each skipped draw.
    return source


def has_unseeded_shuffle(dataset: tf.data.Dataset) -> bool:
    """One that takes its seeds from the system, since neither it nor the process had a seed when it was made."""
    return any(each._seed == 0 and each._seed2 == 0 for each in stages_of_kind(dataset, "Shuffle"))


class SeedCounts:
    """Of a dataset's shuffles. A saved iterator lacks the count of one that it has read to its end, or not begun."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        """Before the dataset's own iterator is made: a probe takes a turn, which is then given back."""
        found = [each for each in stages_of_kind(dataset, "Shuffle") if each._reshuffle_each_iteration]
        self._shuffles = list({id(each): each for each in found}.values())
        self._probes = [_unstarted_iterator(each) for each in self._shuffles]
        self._first = [count - _SEEDS_A_TURN for count in self.read()]
        self._uses = Counter(map(id, found))
        self.write(self._first)

    def after(self, passes: int) -> list[int]:
        """For a dataset that opens each shuffle once a pass."""
        turns = (passes * self._uses[id(each)] for each in self._shuffles)
        return [first + _SEEDS_A_TURN * count for first, count in zip(self._first, turns, strict=True)]

    def read(self) -> list[int]:
        return list(map(_draws_seen_by, self._probes))

    def write(self, counts: list[int]) -> None:
        for shuffle, count in zip(self._shuffles, counts, strict=False):
            _set_draws(shuffle, count)


def _draws_seen_by(probe: Any) -> int:
    with tf.device("/cpu:0"):
        for part in tf.raw_ops.SerializeIterator(resource_handle=probe._iterator_resource, external_state_policy=1):
            content = tensor_pb2.TensorProto.FromString(tf.io.serialize_tensor(part).numpy()).tensor_content
            data = tensor_pb2.VariantTensorDataProto.FromString(content[content.index(_FIRST_FIELD) :])
            if _COUNT in (names := data.metadata.decode().split("@@")[1:]):
                compressed = tf.io.parse_tensor(data.tensors[0].SerializeToString(), tf.variant)
                kinds = {"output_types": [tf.int64] * len(names), "output_shapes": [[]] * len(names)}
                return int(tf.raw_ops.UncompressElement(compressed=compressed, **kinds)[names.index(_COUNT)])
    raise UnsupportedVersion("a saved shuffle has no count of its seeds")


def _unstarted_iterator(shuffle: Any) -> Any:
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    with tf.device("/cpu:0"):
        return iter(shuffle.with_options(options))


def _set_draws(shuffle: Any, count: int) -> None:
    """Only the restore of an iterator sets that count, so this restores one that has read nothing."""
    zeros = dict.fromkeys(("num_random_samples", "seed", "seed2", "epoch", "num_elements", "slices_size"), 0)
    parts = {
        _PLACE: {_COUNT: count, "end_of_input_sequence": 1, **zeros},
        f"{_PLACE}:buffer": {"num_elements": 0},
    }
    state = tensor_pb2.TensorProto(dtype=tf.variant.as_datatype_enum, tensor_shape={"dim": [{"size": len(parts)}]})
    for place, values in parts.items():
        tensors = [tf.make_tensor_proto(each, tf.int64) for each in values.values()]
        names = "@@".join([place, *values]).encode()
        state.variant_val.add(type_name="tensorflow::Iterator", metadata=names, tensors=tensors)
    # Should TensorFlow refuse, a resume meets another batch than it saved, and says so.
    with tf.device("/cpu:0"), suppress(tf.errors.OpError):
        iterator = _unstarted_iterator(shuffle)
        serialized = tf.io.parse_tensor(state.SerializeToString(), tf.variant)
        tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=serialized)
