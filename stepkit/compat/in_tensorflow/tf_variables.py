"""Reads many variables with one op. `read_value` takes thirty times as long for each."""

from collections import defaultdict
from collections.abc import Iterable

import tensorflow as tf

from stepkit.compat.in_tensorflow.tf_graphs import is_stateful
from stepkit.compat.versions import UnsupportedVersion, trying_speed_up

_READ_ALL = "_ReadVariablesOp"


def read_all(variables: Iterable[tf.Variable]) -> list[tf.Tensor]:
    """Each value stays on its device, and is copied only once its variable is written to."""
    given, by_device = list(variables), defaultdict(list)
    for each in given if tf.executing_eagerly() else ():
        if not isinstance(each, tf.distribute.DistributedValues) and "CPU" in each.device:
            by_device[each.device].append(each)
    values: dict[int, tf.Tensor] = {}
    for together in by_device.values():
        with trying_speed_up("reading variables at once"):
            values.update(zip(map(id, together), _read_at_once(together), strict=True))
    return [values[id(each)] if id(each) in values else each.read_value() for each in given]


def read_to_host(variables: Iterable[tf.Variable]) -> list[tf.Tensor]:
    """On a CPU, each is copied only once its variable is written to."""
    values = read_all(variables)
    with tf.device("CPU:0"):
        return [each if "CPU" in each.device else tf.identity(each) for each in values]


def _read_at_once(variables: list[tf.Variable]) -> list[tf.Tensor]:
    from tensorflow.python.eager import context, execute

    if not is_stateful(_READ_ALL):  # As for any op that is not there.
        raise UnsupportedVersion(f"the op {_READ_ALL} is gone")
    attributes = ("N", len(variables), "dtypes", [each.dtype.as_datatype_enum for each in variables])
    handles = [each.handle for each in variables]
    return list(execute.execute(_READ_ALL, len(handles), handles, attributes, context.context()))
