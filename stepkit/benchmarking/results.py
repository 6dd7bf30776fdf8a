"""The figures of a benchmark, as JSON."""

import dataclasses
import platform
import re
import statistics
from pathlib import Path
from typing import Any

import tensorflow as tf

from stepkit.benchmarking.rounds import Measured
from stepkit.distribute.devices import core_count

Result = dict[str, Any]


def results_of(measured: list[Measured], own_batch_size: Any) -> list[Result]:
    results = [_result(each, own_batch_size) for each in measured]
    for each, result in zip(measured, results, strict=True):
        fewer = [other for other in measured if _differs_by_fewer_devices(other, each)]
        if base := min(fewer, key=_replicas, default=None):
            gain = _median_ratio(each, base)
            result["scaling_efficiency"] = gain * _replicas(base) / _replicas(each)
    return results


def hardware() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    gpus = [each.get("device_name", "GPU") for each in details]
    return {"cpu": model[1] if model else platform.machine(), "cores": core_count(), "gpus": gpus}


def _result(measured: Measured, own_batch_size: Any) -> Result:
    setting, ready, timings = measured.setting, measured.ready, measured.timings
    result = {name: setting.options.get(name) for name in ("plan", "devices", "precision", "threads")}
    result |= {"batch_size": setting.batch_size or own_batch_size}
    result |= {"error": measured.error, "heat": measured.group}
    if measured.error is not None or ready is None:
        return result
    speeds = [each.steps_per_second for each in timings]
    return {
        **result,
        **dataclasses.asdict(ready),
        "steps_per_second": statistics.median(speeds),
        "examples_per_second": statistics.median(speeds) * ready.examples_per_step,
        "rounds": speeds,
        "spread": (max(speeds) - min(speeds)) / 2 / statistics.median(speeds),
        "cached_steps_per_second": statistics.median(each.cached_steps_per_second for each in timings),
        "cached_gain": statistics.median(each.cached_steps_per_second / each.steps_per_second for each in timings),
        "peak_host_bytes": timings[-1].peak_host_bytes,
        "peak_gpu_bytes": timings[-1].peak_gpu_bytes,
        "scaling_efficiency": None,
    }


def _replicas(measured: Measured) -> int:
    return measured.ready.replicas if measured.ready and measured.error is None else 0


def _differs_by_fewer_devices(one: Measured, other: Measured) -> bool:
    first, second = ({**each.setting.options, "devices": None} for each in (one, other))
    has_same_size = one.setting.batch_size == other.setting.batch_size
    return first == second and has_same_size and 0 < _replicas(one) < _replicas(other)


def _median_ratio(one: Measured, other: Measured) -> float:
    pairs = zip(one.timings, other.timings, strict=True)
    return statistics.median(own.steps_per_second / its.steps_per_second for own, its in pairs)
