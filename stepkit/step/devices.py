"""Starts TensorFlow on the devices and threads that were asked for."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.quiet import quiet_start
from stepkit.step import upstream

_TOO_LATE = (
    "TensorFlow fixes that at its first tensor, model or dataset. Make those inside the recipe's step and "
    "data functions, not at the top of the file, and start a new process."
)


def start(devices: Any, threads: int | None, usual_threads: int | None = None) -> tf.distribute.Strategy:
    """The strategy for `devices`. `threads` is a demand; `usual_threads` yields if TensorFlow has started."""
    if keras.backend.backend() != "tensorflow":
        raise StepkitError(f"Keras runs on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")
    _require_one_machine(devices)
    with quiet_start():
        gpus = tf.config.get_visible_devices("GPU")
    if not upstream.runtime_has_started():
        _configure(gpus, threads or usual_threads)
    elif threads not in (None, thread_count()):
        raise StepkitError(
            f"threads is {threads}, but TensorFlow has already started with {thread_count()}. {_TOO_LATE}"
        )
    if isinstance(devices, tf.distribute.Strategy):
        return devices
    return _strategy_on(_device_names(str(devices).lower().replace(" ", ""), len(gpus)), has_gpu=bool(gpus))


@contextmanager
def keeping_the_precision_policy() -> Iterator[None]:
    """A recipe may set Keras's global policy, which must not outlast it."""
    policy = keras.config.dtype_policy()
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    from_environment = int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0))
    return tf.config.threading.get_intra_op_parallelism_threads() or from_environment or cores


def describe(strategy: tf.distribute.Strategy) -> str:
    """The devices as the `devices` option would name them."""
    if strategy is tf.distribute.get_strategy():
        return "gpu:0" if tf.config.get_visible_devices("GPU") else "cpu"
    specs = [tf.DeviceSpec.from_string(name) for name in strategy.extended.worker_devices]
    if specs[0].device_type == "CPU":
        return "cpu" if len(specs) == 1 else f"cpu:{len(specs)}"
    return f"{specs[0].device_type.lower()}:{','.join(str(spec.device_index) for spec in specs)}"


def _require_one_machine(devices: Any) -> None:
    """Each worker would train by itself, and all would write to one folder."""
    cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec().as_dict()
    is_multi_worker = isinstance(devices, tf.distribute.MultiWorkerMirroredStrategy)
    if is_multi_worker or sum(map(len, cluster.values())) > 1:
        raise StepkitError("stepkit trains on one machine. Unset TF_CONFIG, and choose this machine's devices.")


def _configure(gpus: list[Any], threads: int | None) -> None:
    if threads is not None:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
    # A GPU that the user has split into logical devices has a fixed size.
    if not any(tf.config.get_logical_device_configuration(gpu) for gpu in gpus):
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)


def _device_names(devices: str, gpu_count: int) -> list[str]:
    if devices == "cpu" or (devices == "auto" and not gpu_count):
        return _cpus(1)
    if devices in ("auto", "gpu"):
        return _gpus(list(range(gpu_count or 1)))
    if match := re.fullmatch(r"cpu:([1-9]\d*)", devices):
        return _cpus(int(match[1]))
    if re.fullmatch(r"gpu:\d+(,\d+)*", devices):
        return _gpus(sorted({int(index) for index in devices.removeprefix("gpu:").split(",")}))
    raise StepkitError(f"devices is '{devices}'. Give auto, cpu, cpu:2 (that many logical devices), gpu:0 or gpu:0,1.")


def _cpus(count: int) -> list[str]:
    cpu = tf.config.list_physical_devices("CPU")[0]
    present = len(tf.config.get_logical_device_configuration(cpu) or [cpu])
    if count > present:
        if upstream.runtime_has_started():
            raise StepkitError(
                f"devices is cpu:{count}, but TensorFlow has already started with {present}. {_TOO_LATE}"
            )
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
    return [f"/cpu:{index}" for index in range(count)]


def _gpus(indices: list[int]) -> list[str]:
    present = len(tf.config.list_logical_devices("GPU")) if tf.config.get_visible_devices("GPU") else 0
    if indices[-1] >= present:
        raise StepkitError(
            f"There is no gpu:{indices[-1]}: TensorFlow sees {present} GPUs. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES and install stepkit's cuda extra, or set devices to cpu."
        )
    return [f"/gpu:{index}" for index in indices]


def _strategy_on(names: list[str], *, has_gpu: bool) -> tf.distribute.Strategy:
    if names == ["/gpu:0" if has_gpu else "/cpu:0"]:
        return tf.distribute.get_strategy()
    if len(names) == 1:
        return tf.distribute.OneDeviceStrategy(names[0])
    # On CPUs the default collectives clash with those of an earlier strategy in the same process.
    reduction = tf.distribute.ReductionToOneDevice() if names[0].startswith("/cpu") else None
    return tf.distribute.MirroredStrategy(names, cross_device_ops=reduction)
