"""Makes raw `tf.random.*` draws a function of the seed, the iteration and the replica."""

import functools
import threading
from contextlib import AbstractContextManager

import tensorflow as tf

from stepkit.compat.global_rng import derive_seed
from stepkit.compat.in_tensorflow import tf_random, tf_runtime

_DRAW_STRIDE = 2**32  # Philox blocks set aside for one op.
_LOOP_FACTOR = 65_537


class RawRandom:
    """Its state is laid out as a Philox generator's: the position within the step, the step, and the key."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        devices = [None] if tf_runtime.is_default_strategy(strategy) else strategy.extended.worker_devices
        self.states = [_state_on(device, threading.get_ident()) for device in devices]

    @property
    def state(self) -> tf.Variable:
        """This replica's."""
        replica = tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group)
        return self.states[int(replica) % len(self.states)]

    def serving(self) -> AbstractContextManager[None]:
        """Holds in this thread, so enter it in each replica."""
        return tf_random.drawing_raw_ops_from(self._next)

    def _next(self, op_seed: int | None) -> tf_random.Philox:
        state = self.state.read_value()
        if op_seed is None:
            self.state.assign_add([_DRAW_STRIDE, 0, 0], read_value=False)
        else:  # Ops that were given one seed keep drawing alike, as when an image and its mask are flipped.
            rounds = tf.constant(0, tf.int64)
            for counter in tf_random.loop_counters():
                rounds = rounds * _LOOP_FACTOR + tf.cast(counter, tf.int64)
            key = tf.bitwise.bitwise_xor(state[2], derive_seed(int(op_seed), bits=63))
            state = tf.stack([rounds * _DRAW_STRIDE, state[1], key])
        words = tf.bitcast(state, tf.uint64)
        return {"counter": words[:2], "key": words[2:], "alg": tf.random.Algorithm.PHILOX.value}


@functools.cache
def _state_on(device: str | None, thread: int) -> tf.Variable:
    """Shared by all runs, since a `tf.function` outside the step keeps the variable that it was first traced with."""
    with tf.init_scope(), tf.device(device):
        return tf_runtime.unmirrored_variable([0, 0, 0], tf.int64, "raw_random")
