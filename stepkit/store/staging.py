"""The one extra copy of the state, from which a checkpoint is written while training goes on."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from stepkit.compat.in_tensorflow.tf_variables import read_to_host
from stepkit.data.buffers import new_buffer, shared
from stepkit.step.state.inventory import Inventory, Key, per_replica_keys, replica_parts

_LARGE_BYTES = 2**18
_COPIERS = 4


class Staging:
    """Large variables on the host are copied into buffers that every save reuses.

    A plain read shares the variable's memory, and the next step would pay for a copy into newly mapped pages.
    No step writes to a frozen variable, so that is only read.
    """

    def __init__(self) -> None:
        self._buffers: dict[object, np.ndarray] = {}

    def prepare(self, variables: list[tf.Variable]) -> None:
        for variable in variables:
            if _is_large_on_host(first := replica_parts(variable)[0]):
                self._buffer_for(first).fill(0)  # Maps its pages.

    def read(self, inventory: Inventory) -> dict[Key, list[tf.Tensor]]:
        """The values as they are now, on the host. They hold until the next read."""
        apart = per_replica_keys(inventory)
        parts = {
            key: _distinct_parts(variable) if key in apart else replica_parts(variable)[:1]
            for key, variable in inventory.variables.items()
        }
        distinct = {id(part): part for each in parts.values() for part in each}
        changing = (each for key, each in parts.items() if id(inventory.variables[key]) not in inventory.frozen)
        staged = {id(part): part for each in changing for part in each if _is_large_on_host(part)}
        with ThreadPoolExecutor(_COPIERS) as pool:
            large = {name: pool.submit(self._copy, part) for name, part in staged.items()}
            small = {name: part for name, part in distinct.items() if name not in large}
            copies = dict(zip(small, read_to_host(small.values()), strict=True))
        copies.update((name, copy.result()) for name, copy in large.items())
        return {key: [copies[id(part)] for part in each] for key, each in parts.items()}

    def _copy(self, variable: tf.Variable) -> tf.Tensor:
        buffer = self._buffer_for(variable)
        np.copyto(buffer, np.asarray(memoryview(variable.read_value())))
        return shared(buffer)

    def _buffer_for(self, variable: tf.Variable) -> np.ndarray:
        if variable.ref() not in self._buffers:
            self._buffers[variable.ref()] = new_buffer(variable.shape, variable.dtype.as_numpy_dtype)
        return self._buffers[variable.ref()]


def _distinct_parts(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    """Each replica's copy. The first stands in for those that equal it, so a frozen model is stored once."""
    first, *others = replica_parts(variable)
    return first, *(first if _are_equal(first, each) else each for each in others)


def _are_equal(one: tf.Variable, other: tf.Variable) -> bool:
    return one.shape.is_fully_defined() and bool(tf.reduce_all(tf.equal(one, other)))


def _is_large_on_host(variable: tf.Variable) -> bool:
    is_plain = variable.dtype in (tf.float16, tf.float32, tf.float64) and variable.shape.is_fully_defined()
    return is_plain and "CPU" in variable.device and _bytes_of(variable) >= _LARGE_BYTES


def _bytes_of(variable: tf.Variable) -> int:
    return variable.shape.num_elements() * variable.dtype.size
