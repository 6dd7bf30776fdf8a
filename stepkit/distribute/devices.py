"""Starts TensorFlow on the devices and threads that were asked for."""

import os
import re
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger
from stepkit.base.process.memory import reuse_freed_memory
from stepkit.base.quiet import gpu_expected, quiet_start
from stepkit.compat.in_tensorflow import tf_runtime
from stepkit.distribute.clusters.cluster import Cluster, connect
from stepkit.distribute.clusters.srun import share_of

_TOO_LATE = (
    "TensorFlow fixes that at its first tensor, model or dataset. Make those inside the recipe's step and "
    "data functions, not at the top of the file, and start a new process."
)
_GPU_FIX = "Check nvidia-smi and CUDA_VISIBLE_DEVICES and install stepkit's cuda extra, or set devices to cpu."

_connected: dict[tuple[str, ...], tf.distribute.Strategy] = {}  # A process joins a cluster once.


def start(
    devices: Any,
    threads: int | None,
    usual_threads: int | None = None,
    cluster: Cluster | None = None,
    peer_timeout: float = 0,
) -> tf.distribute.Strategy:
    """The strategy for `devices`. `threads` is a demand; `usual_threads` yields if TensorFlow has started."""
    if keras.backend.backend() != "tensorflow":
        raise StepkitError(f"Keras runs on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")
    gpus = visible_gpus()
    tune_allocator()
    if not tf_runtime.runtime_has_started():
        _configure(gpus, threads or usual_threads or default_threads())
    elif threads not in (None, thread_count()):
        raise StepkitError(
            f"threads is {threads}, but TensorFlow has already started with {thread_count()}. {_TOO_LATE}"
        )
    if isinstance(devices, tf.distribute.Strategy):
        return _supported(devices)
    asked = str(devices).lower().replace(" ", "")
    if cluster is not None:
        return _across_workers(cluster, asked, gpus, peer_timeout)
    kind, indices = _parse(asked, _gpu_count(gpus))
    if kind == "cpu":
        _provide_cpus(len(indices))
    return _strategy_on([f"/{kind}:{index}" for index in indices], has_gpu=bool(gpus))


def thread_count() -> int:
    return _chosen_threads() or core_count()


def visible_gpus() -> list[Any]:
    """The first look at them makes TensorFlow print."""
    with quiet_start():
        return tf.config.get_visible_devices("GPU")


def tune_allocator(micro_batches: int = 1) -> None:
    if not tf.config.get_visible_devices("GPU"):
        reuse_freed_memory(micro_batches)


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads() -> int:
    """A training step runs several ops at once, and their threads would fight over the cores."""
    return _chosen_threads() or max(1, core_count() // 2)


def threads_are_open() -> bool:
    """Whether there is more than one number that they could have, and nobody has fixed it yet."""
    return core_count() > 1 and not tf_runtime.runtime_has_started() and not _chosen_threads()


def describe(strategy: tf.distribute.Strategy) -> str:
    """The devices as the `devices` option would name them, and the number of workers if there are several."""
    if tf_runtime.is_default_strategy(strategy):
        return "gpu:0" if tf.config.get_visible_devices("GPU") else "cpu"
    specs = [tf.DeviceSpec.from_string(name) for name in strategy.extended.worker_devices]
    if specs[0].device_type == "CPU":
        local = "cpu" if len(specs) == 1 else f"cpu:{len(specs)}"
    else:
        local = f"{specs[0].device_type.lower()}:{','.join(str(spec.device_index) for spec in specs)}"
    workers = strategy.num_replicas_in_sync // len(specs)
    return local if workers == 1 else f"{local} on each of {workers} workers"


def first_gpu(strategy: tf.distribute.Strategy) -> str | None:
    """Where a graph takes its batches, if not on the host."""
    is_default = tf_runtime.is_default_strategy(strategy)
    logical = [each.name for each in tf.config.list_logical_devices("GPU")]
    return next((name for name in (logical if is_default else strategy.extended.worker_devices) if "GPU" in name), None)


def warn_of_reserved_gpus() -> None:
    """Before child processes are to use them. Only without memory growth does TensorFlow take all of a GPU."""
    if not tf_runtime.runtime_has_started() or os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true":
        return
    gpus, config = tf.config.get_visible_devices("GPU"), tf.config.experimental
    if not all(config.get_memory_growth(each) or tf.config.get_logical_device_configuration(each) for each in gpus):
        logger.warning(
            "This process has reserved nearly all of the GPU's memory, so the child processes may run out of it. "
            "Restart it, and set the environment variable TF_FORCE_GPU_ALLOW_GROWTH=true before TensorFlow starts."
        )


def _supported(strategy: tf.distribute.Strategy) -> tf.distribute.Strategy:
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        raise StepkitError("A parameter server updates out of step, so no run repeats. Name the workers in TF_CONFIG.")
    return strategy


def _chosen_threads() -> int:
    return tf.config.threading.get_intra_op_parallelism_threads() or int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0))


def _configure(gpus: list[Any], threads: int) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    # A GPU that the user has split into logical devices has a fixed size.
    if not any(tf.config.get_logical_device_configuration(gpu) for gpu in gpus):
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)


def _gpu_count(gpus: list[Any]) -> int:
    """Of logical devices. To list those would start TensorFlow."""
    return sum(len(tf.config.get_logical_device_configuration(gpu) or [gpu]) for gpu in gpus)


def _parse(devices: str, gpu_count: int) -> tuple[str, list[int]]:
    if devices == "auto" and not gpu_count and gpu_expected():
        logger.warning(f"This machine has a GPU that TensorFlow cannot use, so the run is on the CPU. {_GPU_FIX}")
    if devices == "cpu" or (devices == "auto" and not gpu_count):
        return "cpu", [0]
    if match := re.fullmatch(r"cpu:([1-9]\d*)", devices):
        return "cpu", list(range(int(match[1])))
    if devices in ("auto", "gpu"):
        indices = list(range(gpu_count or 1))
    elif re.fullmatch(r"gpu:\d+(,\d+)*", devices):
        indices = sorted({int(index) for index in devices.removeprefix("gpu:").split(",")})
    else:
        raise StepkitError(
            f"devices is '{devices}'. Give auto, cpu, cpu:2 (that many logical devices), gpu:0 or gpu:0,1."
        )
    if indices[-1] >= gpu_count:
        raise StepkitError(f"There is no gpu:{indices[-1]}: TensorFlow sees {gpu_count} GPUs. {_GPU_FIX}")
    return "gpu", indices


def _provide_cpus(count: int) -> None:
    cpu = tf.config.list_physical_devices("CPU")[0]
    present = len(tf.config.get_logical_device_configuration(cpu) or [cpu])
    if count <= present:
        return
    if tf_runtime.runtime_has_started():
        raise StepkitError(f"devices is cpu:{count}, but TensorFlow has already started with {present}. {_TOO_LATE}")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)


def _strategy_on(names: list[str], *, has_gpu: bool) -> tf.distribute.Strategy:
    if names == ["/gpu:0" if has_gpu else "/cpu:0"]:
        return tf.distribute.get_strategy()
    if len(names) == 1:
        return tf.distribute.OneDeviceStrategy(names[0])
    # On CPUs the default collectives clash with those of an earlier strategy in the same process.
    reduction = tf.distribute.ReductionToOneDevice() if names[0].startswith("/cpu") else None
    return tf.distribute.MirroredStrategy(names, cross_device_ops=reduction)


def _across_workers(cluster: Cluster, devices: str, gpus: list[Any], peer_timeout: float) -> tf.distribute.Strategy:
    """That strategy takes every visible GPU, or else one CPU."""
    key = (devices, *cluster.addresses)
    if key not in _connected:
        kind, indices = _parse(devices, len(gpus))
        if kind == "cpu" and len(indices) > 1:
            raise StepkitError(f"devices is {devices}, but a worker has one CPU device. Give cpu, or add workers.")
        if tf_runtime.runtime_has_started():
            cause = "srun started" if cluster.is_from_srun else "TF_CONFIG names"
            raise StepkitError(f"{cause} workers, but TensorFlow has already started without them. {_TOO_LATE}")
        if kind == "gpu" and devices in ("auto", "gpu"):
            indices = share_of(indices, *cluster.gpu_share)
        tf.config.set_visible_devices([gpus[index] for index in indices] if kind == "gpu" else [], "GPU")
        _connected[key] = connect(cluster, peer_timeout)
    return _connected[key]
