"""The checks that TensorFlow's kernels make and XLA drops: indices, labels, divisors and assertions.

A compiled step notes the first that fails in a variable, and the host raises it after the call.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from stepkit.compat.in_tensorflow import tf_graphs
from stepkit.plans.rewrites.stages import device_name

_GRADIENT_SCOPES = ("gradient_tape/", "gradients/")  # Those ops use the indices of the forward pass again.


class _Check(NamedTuple):
    message: str  # With places for {value} and {limit}.
    measure: Callable[[], tuple[Any, Any, Any]]  # Which entries are wrong, the entries, and their limit.


class Guard:
    def __init__(self, devices: Iterable[str] = ("",)) -> None:
        self._messages: list[str] = []
        self._faults = {device_name(each): _blank_fault(each) for each in devices}

    def checking(self) -> AbstractContextManager[None]:
        """Around a trace. A `tf.function` inside is left as it is, since its trace outlives this one."""
        root = tf.compat.v1.get_default_graph()

        def watch(op: tf.Operation) -> None:
            if tf_graphs.enclosing_function(op.graph) is root and (check := _check_for(op)) is not None:
                self._add(op, check)

        return tf_graphs.watching_traced_ops(_CHECKS, watch)

    def raise_fault(self) -> None:
        number, value, limit = max(tuple(each.numpy()) for each in self._faults.values())
        if number:
            for each in self._faults.values():
                each.assign(tf.zeros_like(each))
            message = self._messages[number - 1].replace("{value}", str(value)).replace("{limit}", str(limit))
            raise tf.errors.InvalidArgumentError(None, None, message)

    def _add(self, op: tf.Operation, check: _Check) -> None:
        self._messages.append(f"{check.message} [{op.type} at {op.name}; the plan graph also tells the line]")
        is_wrong, *numbers = check.measure()
        least = tf.constant(tf.int64.min, tf.int64)
        value, limit = (tf.reduce_max(tf.where(is_wrong, tf.cast(each, tf.int64), least)) for each in numbers)
        fault = self._faults.get(device_name(op.device), next(iter(self._faults.values())))
        found, before = tf.stack([tf.constant(len(self._messages), tf.int64), value, limit]), fault.read_value()
        fault.assign(tf.where(tf.reduce_any(is_wrong) & tf.equal(before[0], 0), found, before))


def _blank_fault(device: str) -> tf.Variable:
    """The number of the check from 1, its value and its limit."""
    with tf.device(device):
        return tf.Variable(tf.zeros([3], tf.int64), trainable=False)


def checked_ops(graph: Any, *, is_reachable: bool = True) -> Iterator[tuple[tf.Operation, bool]]:
    """The ops that may raise when they are not compiled, each with whether a `Guard` reaches it."""
    yield from ((op, is_reachable) for op in graph.get_operations() if _check_for(op) is not None)
    for called, is_inner in tf_graphs.called_functions(graph):
        yield from checked_ops(called, is_reachable=is_reachable and is_inner)


def _check_for(op: tf.Operation) -> _Check | None:
    is_of_gradient = any(scope in op.name for scope in _GRADIENT_SCOPES)
    return None if is_of_gradient or op.type not in _CHECKS else _CHECKS[op.type](op, *op.inputs)


def _in_range(indices: tf.Tensor, of: tf.Tensor, axes: Any, *, wraps: bool = False, wording: str = "") -> _Check | None:
    """That `indices` lie within those axes of a tensor or a variable."""
    shape = of.shape if of.dtype != tf.resource else tf_graphs.shape_behind(of)
    fixed = tf.get_static_value(indices)
    if fixed is not None and shape.rank is not None and not tf.is_tensor(axes):
        limits = np.array([size or 0 for size in shape.as_list()])[axes]
        if ((fixed < limits) & (fixed >= -limits * wraps)).all():
            return None

    def measure() -> tuple[Any, Any, Any]:
        sizes = tf.shape(of) if of.dtype != tf.resource else tf.raw_ops.VariableShape(input=of)
        limits, wide = tf.cast(tf.gather(sizes, axes % tf.size(sizes)), tf.int64), tf.cast(indices, tf.int64)
        return (wide >= limits) | (wide < (-limits if wraps else 0)), wide, limits

    return _Check(wording or "An index = {value} is not in [0, {limit})", measure)


def _gather(op: tf.Operation, params: tf.Tensor, indices: tf.Tensor, axis: Any = None) -> _Check | None:
    axis = op.get_attr("batch_dims") if axis is None else axis
    fixed = tf.get_static_value(axis)
    return _in_range(indices, params, axis if fixed is None else int(fixed))


def _rows(op: tf.Operation, target: tf.Tensor, indices: tf.Tensor, *_: Any) -> _Check | None:
    return _in_range(indices, target, 0)


def _points(op: tf.Operation, target: tf.Tensor, indices: tf.Tensor, *_: Any) -> _Check | None:
    depth = indices.shape[-1] if indices.shape.rank else None
    return None if depth is None else _in_range(indices, target, np.arange(depth))


def _scatter(op: tf.Operation, indices: tf.Tensor, updates: tf.Tensor, shape: tf.Tensor) -> _Check:
    def measure() -> tuple[Any, Any, Any]:
        limits = shape[: tf.shape(indices)[-1]]
        return (indices >= limits) | (indices < 0), indices, limits

    return _Check("An index = {value} is not in [0, {limit})", measure)


def _slice(op: tf.Operation, array: tf.Tensor, begin: tf.Tensor, *_: Any) -> _Check | None:
    """`x[i]`, where `i` is a tensor."""
    picked, new, dots = (op.get_attr(f"{name}_mask") for name in ("shrink_axis", "new_axis", "ellipsis"))
    if not picked or tf.get_static_value(begin) is not None or not begin.shape.is_fully_defined():
        return None
    places = [place for place in range(begin.shape[0]) if not new >> place & 1]
    axes = {at: axis - len(places) * (0 < dots < 1 << at) for axis, at in enumerate(places) if picked >> at & 1}

    def measure() -> tuple[Any, Any, Any]:
        check = _in_range(tf.gather(begin, list(axes)), array, tf.constant(list(axes.values())), wraps=True)
        assert check is not None
        return check.measure()

    return _Check("The slice index {value} is out of bounds for an axis of {limit}", measure)


def _labels(op: tf.Operation, logits: tf.Tensor, labels: tf.Tensor) -> _Check | None:
    wording = "Received a label value of {value} which is outside the valid range of [0, {limit})"
    return _in_range(labels, logits, 1, wording=wording)


def _segments(op: tf.Operation, data: tf.Tensor, ids: tf.Tensor, count: tf.Tensor) -> _Check:
    message = "A segment id = {value} is out of range [0, {limit})"
    return _Check(message, lambda: (ids >= tf.cast(count, ids.dtype), ids, count))


def _divisor(op: tf.Operation, _: tf.Tensor, divisor: tf.Tensor) -> _Check | None:
    if not divisor.dtype.is_integer or np.all(tf.get_static_value(divisor)):
        return None
    return _Check("Integer division by zero", lambda: (tf.equal(divisor, 0), 0, 0))


def _counts(op: tf.Operation, values: tf.Tensor, *_: Any) -> _Check:
    return _Check("The input of bincount must be non-negative, but holds {value}", lambda: (values < 0, values, 0))


def _assertion(op: tf.Operation, condition: tf.Tensor, *data: tf.Tensor) -> _Check:
    fixed = (tf.get_static_value(each) for each in data if each.dtype == tf.string and each.shape.rank == 0)
    words = " ".join(f"[{tf.compat.as_str_any(np.asarray(each).item())}]" for each in fixed if each is not None)
    return _Check(f"assertion failed: {words}", lambda: (~condition, 0, 0))


def _numerics(op: tf.Operation, values: tf.Tensor) -> _Check:
    message = f"{op.get_attr('message').decode(errors='replace')} : Tensor had NaN or Inf values"
    return _Check(message, lambda: (~tf.math.is_finite(values), 0, 0))


def _inverse(op: tf.Operation, matrix: tf.Tensor, *_: Any) -> _Check:
    def measure() -> tuple[Any, Any, Any]:
        given, result = (tf.reduce_all(tf.math.is_finite(tf.abs(each))) for each in (matrix, op.outputs[0]))
        return given & ~result, 0, 0

    return _Check("Input is not invertible", measure)


_BY_KIND: dict[str, Callable[..., _Check | None]] = {
    "GatherV2 ResourceGather": _gather,
    "Gather ResourceScatterUpdate ResourceScatterAdd ResourceScatterSub": _rows,
    "GatherNd ResourceGatherNd ResourceScatterNdUpdate ResourceScatterNdAdd ResourceScatterNdSub": _points,
    "TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax": _points,
    "ScatterNd": _scatter,
    "StridedSlice": _slice,
    "SparseSoftmaxCrossEntropyWithLogits": _labels,
    "UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMin UnsortedSegmentMax": _segments,
    "Div FloorDiv TruncateDiv Mod FloorMod TruncateMod": _divisor,
    "Bincount DenseBincount": _counts,
    "Assert": _assertion,
    "CheckNumerics": _numerics,
    "MatrixInverse MatrixSolve": _inverse,
}
_CHECKS = {op: check for ops, check in _BY_KIND.items() for op in ops.split()}
