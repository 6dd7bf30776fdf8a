"""Ends a collective op that waits too long for another worker.

TensorFlow's own `timeout_seconds` starts a thread for each op, which sleeps out the whole time. Here each op marks its
start and its end in variables on the host, and one thread looks at those. So only the wait in one op counts: not the
length of a call, a step, a trace or a hook.
"""

import atexit
import functools
import math
import threading
import time
from collections.abc import Callable

import tensorflow as tf

from stepkit.compat.in_tensorflow import tf_cluster

_POLL_SECONDS = 0.25


class Watchdog:
    """It lasts as long as the process, since a trained step goes on using its strategy."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._peer_timeout = math.inf
        self._give_up: Callable[[], None] = lambda: None
        with tf.device("/cpu:0"):
            # Plain handles, so that neither a strategy's scope nor a step's trace takes them for its own variables.
            self._is_waiting, self._completed = (
                tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=f"stepkit_{name}_{id(self)}")
                for name in ("is_waiting", "completed")
            )
        _assign(self._completed, 0)
        self.forget_wait()
        tf_cluster.launch_collectives_with(strategy, self._marked)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="stepkit-watchdog", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def arm(self, peer_timeout: float, give_up: Callable[[], None]) -> None:
        """`give_up` is called from the watchdog's thread."""
        self._peer_timeout, self._give_up = peer_timeout, give_up

    def forget_wait(self) -> None:
        """After an error, which leaves the op that it cancels marked as waiting."""
        _assign(self._is_waiting, 0)

    def _marked(self, op: tf_cluster.Collective, value: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([value]):
            started = _assign(self._is_waiting, 1)
        with tf.control_dependencies([started]):
            result = op(value)
        with tf.control_dependencies([result]), tf.device("/cpu:0"):
            _assign(self._is_waiting, 0)
            tf.raw_ops.AssignAddVariableOp(resource=self._completed, value=tf.constant(1, tf.int64))
        return result

    def _watch(self) -> None:
        seen, since = None, time.monotonic()
        while not self._stopping.wait(_POLL_SECONDS):
            completed = _read(self._completed)
            if completed != seen or not _read(self._is_waiting):
                seen, since = completed, time.monotonic()
            elif time.monotonic() - since > self._peer_timeout:
                self.forget_wait()
                self._give_up()

    def _stop(self) -> None:
        """A thread that is inside TensorFlow when Python ends would crash the process."""
        self._stopping.set()
        self._thread.join(4 * _POLL_SECONDS)


@functools.cache
def watchdog_of(strategy: tf.distribute.Strategy) -> Watchdog:
    return Watchdog(strategy)


def _assign(handle: tf.Tensor, value: int) -> tf.Operation | None:
    with tf.device("/cpu:0"):
        return tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(value, tf.int64))


def _read(handle: tf.Tensor) -> int:
    return int(tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64))
