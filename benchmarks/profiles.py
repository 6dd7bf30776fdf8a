"""Where a racer's step spends its time, by kind of op, from its library's profiler. `race.py --profile` prints it."""

import importlib
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from racers.workloads import Workload

from stepkit.children.child import Report

Times = dict[str, float]  # Milliseconds a step.
Stop = Callable[[], Iterator[tuple[str, float]]]  # Ends a profile, and gives its ops with their seconds.

PRODUCTS, OTHER, WALL = "products", "other ops", "wall clock"
# Names of ops in TensorFlow, XLA and PyTorch.
_PRODUCT = re.compile("MatMul|Einsum|Conv2D|^dot|^ynn|convolution|aten::(add|b)?mm$|flash_attention")
_HOLDS_OTHERS = re.compile("while|call|conditional|(Stateless)?(While|If)|.*PartitionedCall|_?Xla.*|Iterator.*|__inf.*")


def profile_laps(report: Report, library: str, workload: Workload, setting: dict[str, Any]) -> None:
    """Reports the times of each epoch but the first."""
    if library == "torch":  # Its profiler takes minutes and gigabytes over thousands of steps.
        workload = replace(workload, steps=min(workload.steps, 20))
    stop: Stop | None = None
    began = 0.0

    def lap() -> None:
        nonlocal stop, began
        times = {PRODUCTS: 0.0, OTHER: 0.0, WALL: 1e3 * (time.perf_counter() - began) / workload.steps}
        for op, seconds in stop() if stop else ():
            times[PRODUCTS if _PRODUCT.search(op) else OTHER] += 1e3 * seconds / workload.steps
        report(times)
        stop = _start_pytorchs() if library == "torch" else _start_tensorflows()
        began = time.perf_counter()

    importlib.import_module(f"racers.in_{library}").run(workload, lap, **setting)


def print_profiles(laps: dict[str, list[Times]]) -> None:
    """TensorFlow runs ops side by side, so their times add up to more than the wall clock's."""
    print(f"        {'ms a step':<14}", *(f"{name:>14}" for name in laps))
    for row in (PRODUCTS, OTHER, WALL):
        print(f"        {row:<14}", *(f"{statistics.median(lap[row] for lap in its):>14.3f}" for its in laps.values()))


def _start_pytorchs() -> Stop:
    import torch

    (profiler := torch.profiler.profile()).start()

    def stop() -> Iterator[tuple[str, float]]:
        profiler.stop()
        return ((each.key, each.self_cpu_time_total / 1e6) for each in profiler.key_averages())

    return stop


def _start_tensorflows() -> Stop:
    import tensorflow as tf

    folder = tempfile.TemporaryDirectory()
    tf.profiler.experimental.start(folder.name, tf.profiler.experimental.ProfilerOptions(device_tracer_level=0))

    def stop() -> Iterator[tuple[str, float]]:
        with folder:
            tf.profiler.experimental.stop()
            (trace,) = Path(folder.name).rglob("*.xplane.pb")
            yield from (each for each in _ops_in(trace) if not _HOLDS_OTHERS.fullmatch(each[0]))

    return stop


def _ops_in(trace: Path) -> Iterator[tuple[str, float]]:
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    for plane in xplane_pb2.XSpace.FromString(trace.read_bytes()).planes:
        of_xla = {number for number, each in plane.stat_metadata.items() if each.name == "hlo_op"}
        for event in (event for line in plane.lines for event in line.events):
            name = plane.event_metadata[event.metadata_id].name
            if any(stat.metadata_id in of_xla for stat in event.stats):
                yield name.partition(".")[0], event.duration_ps / 1e12
            elif typed := re.fullmatch(r"[^: ]+:(\w+)", name):
                yield typed[1], event.duration_ps / 1e12
