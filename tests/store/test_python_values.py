"""Python state goes through a checkpoint and comes back with the same types and bits."""

import enum
import json
import re
import struct
import sys
from collections import Counter, OrderedDict, defaultdict, namedtuple

import keras
import numpy as np
import pytest
import tensorflow as tf

from stepkit.store.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from stepkit.store.python_values import Unsavable, copied, digest

BFLOAT16 = tf.bfloat16.as_numpy_dtype
NUMBERS = [*"?bhilqBHILQefdFD", BFLOAT16]
GRID = np.arange(6).reshape(2, 3)
VALUES = [
    *(None, True, 1, 1.0, -0.0, 0.1, 5e-324, -(10**5000), float("nan"), -float("nan"), float("-inf")),
    *("", "é\ud800\0", b"\xff\0", [], (), {}, [(1, [2])], {"type": "bytes", "base64": "AA=="}),
    {1: 0, "1": 1, None: 2, 2.5: 3, b"1": 4, (1, ("a",)): 5, np.int8(7): 6},
    *(OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1])),
    *(GRID.astype(dtype).T for dtype in [*NUMBERS, ">f4", "U3", "S2", "T"]),
    *(GRID.astype(dtype)[0, 1] for dtype in [*NUMBERS, "U3", "S2"] if dtype not in ("q", "Q")),
    *(np.array(-0.0), np.zeros((0, 2)), np.zeros((0, 2), "U1"), np.array([0x7FC00123], np.uint32).view(np.float32)),
]


def described(value):
    if isinstance(value, dict):
        return type(value), getattr(value, "default_factory", None), described(list(value.items()))
    if isinstance(value, list | tuple):
        return type(value), [described(each) for each in value]
    if isinstance(value, np.ndarray | np.generic | tf.Tensor):
        array = np.asarray(value)
        return type(value), value.dtype, array.shape, array.tolist() if array.dtype.kind in "OT" else array.tobytes()
    return type(value), struct.pack("d", value) if isinstance(value, float) else value


def test_every_kind_of_value_comes_back_from_a_checkpoint(tmp_path):
    tensors = [tf.constant(each) for each in (1, -0.0, [[True]], b"a\0", ["é", ""], GRID.astype(BFLOAT16))]
    values = [*VALUES, *tensors, tf.zeros([0], tf.string)]
    write_checkpoint(Checkpoint({}, set(), {}, {}, {}, {"step": copied(values), "type": None}), tmp_path)
    json.loads((tmp_path / "manifest.json").read_text(), parse_constant=pytest.fail)
    state = read_checkpoint(tmp_path).state
    assert list(state) == ["step", "type"] and digest(state["step"]) == digest(values)
    for back, value in zip(state["step"], values, strict=True):
        assert described(back) == described(value)
    assert len({digest(each) for each in values}) == len(values) - 2  # Two dtypes are there under both their codes.


def test_a_copy_is_its_own_and_a_digest_sees_a_change():
    value = {"a": [np.zeros(2)], "b": np.array(1), "c": np.array(["x"]), "d": np.ones(2, np.longdouble)}
    copy, before = copied(value), digest(value)
    for array in (copy["a"][0], copy["b"], copy["c"], copy["d"]):
        array[...] = 2
    assert digest(value) == before != digest(copy)


@pytest.mark.parametrize("holder", [keras.Layer, tf.Module])
def test_tracked_containers_come_back_plain(holder):
    layer = holder()
    layer.seen = {"a": [1, (2, [3])], "b": {"c": 4}}
    assert described(copied(layer.seen)) == described({"a": [1, (2, [3])], "b": {"c": 4}})
    assert type(copied(defaultdict(lambda: 1, a=2))) is dict


def test_what_cannot_be_saved_is_named():
    loop, shared = [], [1]
    loop.append({"a": loop})
    assert copied([shared, shared]) == [[1], [1]]
    for value, message in [
        ({"a": [sys.__stdin__]}, "['a'][0] is a TextIOWrapper"),
        (loop, "[0]['a'] is a list that holds itself"),
        ([np.array([None])], "[0] is a NumPy value of dtype object"),
        ([{frozenset(): 1}], "a key of [0] is a frozenset"),
        (enum.IntEnum("Phase", "warm").warm, "the value is a Phase"),
        ([namedtuple("Pair", "a b")(1, 2)], "[0] is a Pair"),
        ([np.ma.array([1])], "[0] is a MaskedArray"),
        ([tf.Variable(1)], "[0] is a ResourceVariable"),
    ]:
        with pytest.raises(Unsavable, match=re.escape(message)):
            copied(value)
