"""Puts other ops in the place of those behind `tf.random.normal` and its like, whose state no checkpoint can hold."""

import functools
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import control_flow_v2_func_graphs, gen_random_ops

from stepkit.base.process.borrowing import patched
from stepkit.compat.functions import unconverted

Philox = dict[str, Any]  # The key, counter and alg of a stateless op.

UNCOUNTED_LOOP = "stepkit_pieces"  # The name of a loop whose rounds draw as they would if it were unrolled.

_UNCOUNTED_BODY = re.compile(rf"{UNCOUNTED_LOOP}(_\d+)?_body_\d+$")
_this_thread = threading.local()
_get_seed = random_seed.get_seed


def _normal(philox: Philox, shape: Any, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomNormalV2(shape=shape, dtype=dtype, **philox)


def _truncated_normal(philox: Philox, shape: Any, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.StatelessTruncatedNormalV2(shape=shape, dtype=dtype, **philox)


def _uniform(philox: Philox, shape: Any, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniformV2(shape=shape, dtype=dtype, **philox)


def _integers(philox: Philox, shape: Any, least: Any, limit: Any) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniformIntV2(shape=shape, minval=least, maxval=limit, **philox)


def _shuffled(philox: Philox, values: Any) -> tf.Tensor:
    if (values := tf.convert_to_tensor(values)).shape.rank == 0:
        return values
    order = tf.argsort(_uniform(philox, tf.shape(values)[:1], tf.float64))
    return tf.stop_gradient(tf.ensure_shape(tf.gather(values, order), values.shape))


def _categorical(philox: Philox, logits: Any, count: Any, output_dtype: tf.DType) -> tf.Tensor:
    return tf.random.stateless_categorical(logits, count, _seed_from(philox), output_dtype)


def _gamma(philox: Philox, shape: Any, alpha: tf.Tensor) -> tf.Tensor:
    return tf.random.stateless_gamma(_followed_by(shape, alpha), _seed_from(philox), alpha, dtype=alpha.dtype)


def _poisson(philox: Philox, shape: Any, rate: Any, dtype: tf.DType) -> tf.Tensor:
    return tf.random.stateless_poisson(_followed_by(shape, rate), _seed_from(philox), rate, dtype)


def _seed_from(philox: Philox) -> tf.Tensor:
    return _integers(philox, [2], 0, tf.int32.max)


def _followed_by(shape: Any, parameter: Any) -> tf.Tensor:
    return tf.concat([tf.cast(shape, tf.int32), tf.shape(parameter)], 0)


_STATELESS: dict[str, Callable[..., tf.Tensor]] = {
    "random_standard_normal": _normal,
    "truncated_normal": _truncated_normal,
    "random_uniform": _uniform,
    "random_uniform_int": _integers,
    "random_shuffle": _shuffled,
    "multinomial": _categorical,
    "random_gamma": _gamma,
    "random_poisson_v2": _poisson,
}
_STATEFUL = {name: getattr(gen_random_ops, name) for name in _STATELESS}


@unconverted
def _noting_the_seed(op_seed: int | None) -> Any:
    """The op itself is only given seeds that TensorFlow has derived, which do not tell whether the caller gave one."""
    _this_thread.op_seed = op_seed
    return _get_seed(op_seed)


def _draw(op: str, *args: Any, **kwargs: Any) -> tf.Tensor:
    next_philox, is_eager = getattr(_this_thread, "source", None) or (None, None)
    if next_philox is None or (tf.executing_eagerly() and not is_eager):  # A layer that is built during a trace.
        return _STATEFUL[op](*args, **kwargs)
    kept = {name: value for name, value in kwargs.items() if name not in ("seed", "seed2", "name")}
    op_seed, _this_thread.op_seed = getattr(_this_thread, "op_seed", None), None
    return _STATELESS[op](next_philox(op_seed), *args, **kept)


@contextmanager
def drawing_raw_ops_from(next_philox: Callable[[int | None], Philox]) -> Iterator[None]:
    """In this thread each raw draw is made by a stateless op, from `next_philox(the seed that the caller gave)`."""
    with ExitStack() as stack:
        stack.enter_context(patched(random_seed, "get_seed", _noting_the_seed))
        for name in _STATELESS:
            stack.enter_context(patched(gen_random_ops, name, functools.partial(_draw, name)))
        stack.callback(setattr, _this_thread, "source", getattr(_this_thread, "source", None))
        _this_thread.source = (next_philox, tf.executing_eagerly())
        yield


def loop_counters() -> list[tf.Tensor]:
    """How often each `tf.while_loop` around the code that is being traced has gone round."""
    graph, counters = tf.compat.v1.get_default_graph(), []
    while getattr(graph, "is_control_flow_graph", False):
        if isinstance(graph, control_flow_v2_func_graphs.WhileBodyFuncGraph) and not _UNCOUNTED_BODY.search(graph.name):
            counters.append(graph.get_operations()[0].outputs[0])
        graph = graph.outer_graph
    return counters
