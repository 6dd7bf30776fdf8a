"""The workers that `TF_CONFIG` names or `srun` starts, and the strategy that joins them."""

import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import tensorflow as tf

from stepkit.base.errors import RunFailed, StepkitError, listing
from stepkit.base.log import logger
from stepkit.base.quiet import quiet_start
from stepkit.compat.in_tensorflow import tf_cluster
from stepkit.distribute.clusters import slurm, srun

_JOBS = ("chief", "worker")
_POLL_SECONDS = 0.1
_CONNECT_SECONDS = 2.0
_EXAMPLE = '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclass(frozen=True)
class Cluster:
    spec: tf.train.ClusterSpec
    addresses: list[str]  # The chief's comes first.
    index: int  # Of this process.
    is_from_srun: bool = False
    gpu_share: tuple[int, int] = (0, 1)  # This worker's place among those that see the same GPUs, and their number.


def find_cluster(devices: Any, name_job: Callable[[], str | None], seconds: float) -> Cluster | None:
    """None on one machine. It does not start TensorFlow. The last two arguments are for `srun.find_workers`."""
    if isinstance(devices, tf.distribute.MultiWorkerMirroredStrategy):
        return _cluster_of(devices.cluster_resolver)
    is_strategy = isinstance(devices, tf.distribute.Strategy)
    if os.environ.get("TF_CONFIG"):
        cluster, cause, way_out = _from_tf_config(), "TF_CONFIG names", "unset TF_CONFIG"
    else:
        found = srun.find_workers(lambda: None if is_strategy else name_job(), seconds)
        cluster, cause, way_out = _from_srun(found) if found else None, "srun started", f"set {slurm.MODE}=apart"
    if cluster is not None and is_strategy:
        raise StepkitError(
            f"{cause} several workers, but devices is a {type(devices).__name__}, so each would train by "
            f"itself. Leave devices at auto, or {way_out}."
        )
    return cluster


def connect(cluster: Cluster, seconds: float) -> tf.distribute.Strategy:
    """Returns once every worker has come."""
    logger.info(f"Waiting for all {len(cluster.addresses)} workers.")
    fix = (
        f"Start the same command on each within peer_timeout ({seconds:g} s), and check that those ports are free "
        "and can be reached."
    )
    # Inside TensorFlow the chief would wait without end, and hear no signal.
    if cluster.index == 0 and (absent := _absent_after(cluster.addresses[1:], seconds)):
        raise RunFailed(f"The workers did not all connect: nothing answers at {listing(absent)}. {fix}")
    tf_cluster.limit_wait_for_cluster(cluster.spec, seconds)
    options = tf.distribute.experimental.CommunicationOptions()
    try:
        with quiet_start():
            strategy = tf.distribute.MultiWorkerMirroredStrategy(_resolver_of(cluster), options)
        # Only now can the workers ask each other. The strategy reads its options anew for each op.
        if can_use_nccl(_gpus_of_all(cluster, seconds)):
            options.implementation = tf.distribute.experimental.CommunicationImplementation.NCCL
        return strategy
    except tf.errors.OpError as error:
        cause = error.message.splitlines()[0]
        raise RunFailed(f"The workers {listing(cluster.addresses)} did not all connect ({cause}). {fix}") from None
    finally:
        _take_back_sigterm()


def can_use_nccl(gpus: list[list[str]]) -> bool:
    """Given each worker's GPUs. Unasked, TensorFlow uses a ring over gRPC. NCCL refuses two replicas on one GPU."""
    everyones = [gpu for own in gpus for gpu in own]
    return all(gpus) and len(set(everyones)) == len(everyones)


def own_gpus() -> list[str]:
    """For each logical GPU, a name of its physical one that holds across processes and machines."""
    physical = tf.config.list_physical_devices("GPU")
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = chosen.split(",") if chosen else range(len(physical))
    return [
        f"{socket.gethostname()}/{names[physical.index(gpu)]}"
        for gpu in tf.config.get_visible_devices("GPU")
        for _ in tf.config.get_logical_device_configuration(gpu) or [gpu]
    ]


def _gpus_of_all(cluster: Cluster, seconds: float) -> list[list[str]]:
    tf_cluster.post(f"stepkit/gpus/{cluster.index}", json.dumps(own_gpus()))
    answers = [tf_cluster.fetch(f"stepkit/gpus/{index}", seconds) for index in range(len(cluster.addresses))]
    if None in answers:
        raise tf.errors.DeadlineExceededError(None, None, f"{cluster.addresses[answers.index(None)]} does not answer")
    return [json.loads(each) for each in answers if each]


def _absent_after(addresses: list[str], seconds: float) -> list[str]:
    deadline = time.monotonic() + seconds
    while (addresses := [each for each in addresses if not _listens(each)]) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return addresses


def _listens(address: str) -> bool:
    parts = urlsplit(f"//{address}")
    try:
        socket.create_connection((parts.hostname, parts.port or 0), timeout=_CONNECT_SECONDS).close()
    except (OSError, ValueError):
        return False
    return True


def _from_tf_config() -> Cluster | None:
    try:
        return _cluster_of(tf.distribute.cluster_resolver.TFConfigClusterResolver())
    except (ValueError, TypeError, AttributeError) as error:
        raise StepkitError(f"TF_CONFIG cannot be read ({error}). Write it as: {_EXAMPLE}") from None


def _from_srun(found: srun.Membership) -> Cluster:
    spec = tf.train.ClusterSpec({"worker": found.addresses})
    return Cluster(spec, found.addresses, found.index, is_from_srun=True, gpu_share=found.gpu_share)


def _resolver_of(cluster: Cluster) -> Any:
    """Given none, TensorFlow reads TF_CONFIG."""
    if not cluster.is_from_srun:
        return None
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        cluster.spec, task_type="worker", task_id=cluster.index, num_accelerators={"GPU": len(own_gpus())}
    )


def _cluster_of(resolver: Any) -> Cluster | None:
    spec = resolver.cluster_spec()
    jobs = spec.as_dict()
    if others := ({*jobs, resolver.task_type or "worker"} - set(_JOBS)):
        raise StepkitError(f"TF_CONFIG has the job '{min(others)}'. stepkit takes only workers, and one chief at most.")
    tasks = [(job, index) for job in _JOBS for index in range(len(jobs.get(job, [])))]
    if len(tasks) < 2:
        return None
    if len(jobs.get("chief", [])) > 1 or (resolver.task_type, resolver.task_id) not in tasks:
        raise StepkitError(f"TF_CONFIG must have one chief at most, and a task that is in its cluster: {_EXAMPLE}")
    addresses = [spec.task_address(*task) for task in tasks]
    return Cluster(spec, addresses, tasks.index((resolver.task_type, resolver.task_id)))


def _take_back_sigterm() -> None:
    """TensorFlow's server installs a handler of its own, behind Python's back."""
    handler = signal.getsignal(signal.SIGTERM)
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
