"""The figures of a benchmark, as JSON."""

import dataclasses
import platform
import re
import statistics
from pathlib import Path
from typing import Any

import tensorflow as tf

from stepkit.benchmarking.measuring.timing import Timing
from stepkit.benchmarking.rounds import Measured
from stepkit.benchmarking.yardsticks import Yardsticks, under_plan
from stepkit.distribute.devices import core_count

Result = dict[str, Any]


def results_of(measured: list[Measured], yardsticks: Yardsticks, own_batch_size: Any) -> list[Result]:
    results = [_result(each, yardsticks, own_batch_size) for each in measured]
    for each, result in zip(measured, results, strict=True):
        if _replicas(each):
            result |= _parts(each)
        fewer = [other for other in measured if _differs_by_fewer_devices(other, each)]
        if base := min(fewer, key=_replicas, default=None):
            gain = _median_ratio(each, base)
            result["scaling_efficiency"] = gain * _replicas(base) / _replicas(each)
    return results


def fit_results_of(measured: list[Measured], yardsticks: Yardsticks, own_batch_size: Any) -> list[Result]:
    """`gain` is that of the fastest plan of the same setting, whose index is `against`."""
    results = []
    for fit in yardsticks.fits:
        results.append(result := _result(fit, yardsticks, own_batch_size) | {"plan": "Model.fit"})
        peers = [each for each in measured if _replicas(each) and under_plan(each.setting, "graph") == fit.setting]
        if _replicas(fit) and peers:
            best = max(peers, key=lambda each: statistics.median(_speeds(each)))
            result |= {"gain": _median_ratio(best, fit), "against": measured.index(best)}
    return results


def peaks_of(yardsticks: Yardsticks) -> list[Result]:
    return [
        hardware._asdict()
        | {"dtype": peak.ready, "flops_per_second": max(peak.timings, default=None), "error": peak.error}
        for hardware, peak in yardsticks.peaks.items()
    ]


def time_shares(timings: list[Timing]) -> dict[str, float]:
    """They add up to 1. Where noise makes the step slower without a part, that part takes nothing."""
    waiting = statistics.median(each.waiting for each in timings)
    saved = 1 - statistics.median(each.steps_per_second / each.without["input"] for each in timings)
    # A cached batch says nothing of batches of other shapes.
    shares, left = {"input": max(saved, waiting) if all(each.has_one_shape for each in timings) else waiting}, 1.0
    for part in ("optimizer", "all_reduce"):
        ratios = [each.without["input"] / each.without[part] for each in timings if part in each.without]
        after = min(left, statistics.median(ratios or [left]))
        shares[part], left = (1 - shares["input"]) * (left - after), after
    shares["compute"] = (1 - shares["input"]) * left
    return {part: shares[part] for part in ("input", "compute", "all_reduce", "optimizer")}


def hardware() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    gpus = [each.get("device_name", "GPU") for each in details]
    return {"cpu": model[1] if model else platform.machine(), "cores": core_count(), "gpus": gpus}


def _result(measured: Measured, yardsticks: Yardsticks, own_batch_size: Any) -> Result:
    setting, ready = measured.setting, measured.ready
    result = {name: setting.options.get(name) for name in ("plan", "devices", "precision", "threads")}
    result |= {"batch_size": setting.batch_size or own_batch_size}
    result |= {"error": measured.error, "heat": measured.group}
    if not _replicas(measured):
        return result
    speeds = _speeds(measured)
    return {
        **result,
        **dataclasses.asdict(ready),
        "steps_per_second": statistics.median(speeds),
        "examples_per_second": statistics.median(speeds) * ready.examples_per_step,
        "rounds": speeds,
        "spread": (max(speeds) - min(speeds)) / 2 / statistics.median(speeds),
        "peak_host_bytes": measured.timings[-1].peak_host_bytes,
        "peak_gpu_bytes": measured.timings[-1].peak_gpu_bytes,
        **_flops(measured, yardsticks),
    }


def _parts(measured: Measured) -> Result:
    timings = measured.timings
    return {
        "cached_steps_per_second": statistics.median(each.without["input"] for each in timings),
        "cached_gain": statistics.median(each.without["input"] / each.steps_per_second for each in timings),
        "scaling_efficiency": None,
        "time_shares": time_shares(timings) if measured.ready.why_no_time_shares is None else None,
    }


def _flops(measured: Measured, yardsticks: Yardsticks) -> Result:
    work, peak = yardsticks.work_for(measured), yardsticks.peak_for(measured)
    if isinstance(work, str):
        unknown = dict.fromkeys(("flops_per_step", "flops_vary", "flops_per_second", "share_of_peak"))
        return {**unknown, "why_no_flops": work}
    filled = 1 if work.varies else measured.ready.examples_per_step / work.rows  # A short last batch does less.
    rate = work.flops * filled * statistics.median(_speeds(measured))
    return {
        "flops_per_step": work.flops,
        "flops_vary": work.varies,
        "flops_per_second": rate,
        "share_of_peak": peak and rate / peak,
        "why_no_flops": None,
    }


def _speeds(measured: Measured) -> list[float]:
    return [each.steps_per_second for each in measured.timings]


def _replicas(measured: Measured) -> int:
    """0 if it has failed."""
    return measured.ready.replicas if measured.ready and measured.error is None else 0


def _differs_by_fewer_devices(one: Measured, other: Measured) -> bool:
    first, second = ({**each.setting.options, "devices": None} for each in (one, other))
    has_same_size = one.setting.batch_size == other.setting.batch_size
    return first == second and has_same_size and 0 < _replicas(one) < _replicas(other)


def _median_ratio(one: Measured, other: Measured) -> float:
    return statistics.median(own / its for own, its in zip(_speeds(one), _speeds(other), strict=True))
