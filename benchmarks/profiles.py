"""Where a racer's step spends its time, by kind of op, from TensorFlow's profiler. `race.py --profile` prints it."""

import collections
import importlib
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from racers.workloads import Workload

from stepkit.children.child import Report

Times = dict[str, float]  # Milliseconds a step.

WALL, OTHER = "wall clock", "other ops"
# By the type of a TensorFlow op, or the name of one of XLA's. The first that matches counts.
KINDS = {
    "products": "MatMul|Einsum|Conv2D|^dot|^convolution|^ynn|^xnn",
    "optimizer kernels": "ResourceApply",
    "BatchNorm kernels": "FusedBatchNorm",
}
_HOLDS_OTHERS = re.compile(
    "^(while|call|conditional|(Stateless)?(While|If)|.*PartitionedCall|_?Xla.*|Iterator.*|__inference.*)$"
)


def profile_laps(report: Report, library: str, workload: Workload, setting: dict[str, Any]) -> None:
    """Reports the times of each epoch but the first."""
    import tensorflow as tf

    options, began = tf.profiler.experimental.ProfilerOptions(python_tracer_level=0, device_tracer_level=0), None

    def lap() -> None:
        nonlocal began
        times: Times = {}
        if began is not None:
            seconds = time.perf_counter() - began
            tf.profiler.experimental.stop()
            (trace,) = Path(folder).rglob("*.xplane.pb")
            spent = seconds_by_op(trace) | {WALL: seconds}
            times = {name: 1e3 * each / workload.steps for name, each in spent.items()}
            trace.unlink()
        report(times)
        tf.profiler.experimental.start(folder, options)
        began = time.perf_counter()

    with tempfile.TemporaryDirectory() as folder:
        importlib.import_module(f"racers.in_{library}").run(workload, lap, **setting)


def seconds_by_op(trace: Path) -> dict[str, float]:
    seconds: dict[str, float] = collections.defaultdict(float)
    for op, picoseconds in ops_in(trace):
        if not _HOLDS_OTHERS.match(op):
            seconds[op] += picoseconds / 1e12
    return seconds


def ops_in(trace: Path) -> Iterator[tuple[str, int]]:
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    for plane in xplane_pb2.XSpace.FromString(trace.read_bytes()).planes:
        of_xla = {number for number, each in plane.stat_metadata.items() if each.name == "hlo_op"}
        for event in (event for line in plane.lines for event in line.events):
            name = plane.event_metadata[event.metadata_id].name
            if any(stat.metadata_id in of_xla for stat in event.stats):
                yield name.partition(".")[0], event.duration_ps
            elif typed := re.fullmatch(r"[^: ]+:(\w+)", name):
                yield typed[1], event.duration_ps


def by_kind(times: Times) -> Times:
    kinds = dict.fromkeys([*KINDS, OTHER], 0.0)
    for op in times.keys() - {WALL}:
        kinds[next((kind for kind, names in KINDS.items() if re.search(names, op)), OTHER)] += times[op]
    return kinds | {WALL: times[WALL]}


def print_profiles(laps: dict[str, list[Times]]) -> None:
    """Ops run side by side, so their times add up to more than the wall clock's."""
    print(f"        {'ms a step':<20}", *(f"{name:>14}" for name in laps))
    for row in (*KINDS, OTHER, WALL):
        medians = (statistics.median(by_kind(lap)[row] for lap in its) for its in laps.values())
        print(f"        {row:<20}", *(f"{each:>14.3f}" for each in medians))
