"""Private TensorFlow names behind a cluster: its coordination service and its collective ops."""

import functools
from collections.abc import Callable

import tensorflow as tf
from tensorflow.compiler.xla.tsl.protobuf.coordination_config_pb2 import CoordinatedJob
from tensorflow.python.eager import context

Collective = Callable[[tf.Tensor], tf.Tensor]


def limit_wait_for_cluster(cluster: tf.train.ClusterSpec, seconds: float) -> None:
    """Before the strategy is made. Left to that, a worker waits an hour for one that never starts."""
    jobs = [job for job in ("chief", "worker") if job in cluster.jobs]
    context.context().configure_coordination_service(
        service_type="standalone",
        service_leader=f"/job:{jobs[0]}/replica:0/task:0",
        cluster_register_timeout_in_ms=int(seconds * 1000),
        coordinated_jobs=[CoordinatedJob(name=job, num_tasks=cluster.num_tasks(job)) for job in jobs],
    )


def post(key: str, text: str) -> None:
    """To the store of keys and values that the chief keeps for all workers."""
    context.context().set_config_key_value(key, text)


def fetch(key: str, seconds: float) -> str | None:
    try:
        return context.context().get_config_key_value(key, int(seconds * 1000))
    except tf.errors.DeadlineExceededError:
        return None


def withdraw(key: str) -> None:
    context.context().delete_config_key_value(key)


def failed_workers(cluster: tf.train.ClusterSpec) -> list[int]:
    """Those whose heartbeat has stopped, or that have aborted. The chief counts as 0."""
    jobs = [(job, cluster.num_tasks(job)) for job in ("chief", "worker") if job in cluster.jobs]
    return [index for index, error in enumerate(context.context().get_task_states(jobs)) if error is not None]


def abort_cluster(message: str) -> None:
    """Ends every collective op that any worker is waiting in."""
    context.context().report_error_to_cluster(tf.errors.ABORTED, message)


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
