"""Private TensorFlow names behind a cluster's collective ops. tests/test_workers.py fails when one changes."""

import functools
from collections.abc import Callable

import tensorflow as tf

Collective = Callable[[tf.Tensor], tf.Tensor]


def launch_collectives_with(
    strategy: tf.distribute.Strategy, launch: Callable[[Collective, tf.Tensor], tf.Tensor]
) -> None:
    """Each all-reduce and all-gather of this one strategy becomes `launch(op, value)`, on its first local device."""

    def launching(op: Callable[..., tf.Tensor], value: tf.Tensor, *args: object, **kwargs: object) -> tf.Tensor:
        return launch(lambda x: op(x, *args, **kwargs), value)

    for ops in (strategy.extended._cross_device_ops, strategy.extended._host_cross_device_ops):
        launcher = ops._launchers[0]
        for name in ("all_reduce", "_all_gather"):
            setattr(launcher, name, functools.partial(launching, getattr(launcher, name)))
