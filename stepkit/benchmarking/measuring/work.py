"""The FLOPs of a setting's step, on its first batches."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from stepkit.benchmarking.flops import Uncountable, flops_of
from stepkit.benchmarking.measuring.timing import started_alone
from stepkit.children.child import Report
from stepkit.children.setting import Setting
from stepkit.data.batches import components, spec_of
from stepkit.data.stream import Stream
from stepkit.distribute.replicas import row_count
from stepkit.plans.graph import GraphPlan
from stepkit.plans.tracing.traced import TracedStep

_BATCHES = 8
_RUNS_OF_A_SHAPE = 2  # A second shows whether the values matter, as they do to a mask.


@dataclass(frozen=True)
class Work:
    flops: float  # Of one step.
    rows: int  # Of the first batch.
    varies: bool  # Then `flops` is the mean over the first batches.


def count_work(report: Report, setting: Setting) -> None:
    """Reports `Work`, or why it is not known. The setting's plan must be one that traces."""
    with started_alone(setting) as started:
        plan = started.runner.training
        assert isinstance(plan, GraphPlan)
        try:
            report(work_of(plan))
        except Uncountable as error:
            report(str(error))


def work_of(plan: GraphPlan) -> Work:
    traces, batches = {0: plan.first_trace()}, _first_batches(plan.stream)
    counts: dict[str, list[float]] = defaultdict(list)
    for batch in batches:
        if (index := plan.specs.index_for(spec_of(batch))) not in traces:
            traces[index] = TracedStep(plan.task, plan.specs.known[index])
        if len(alike := counts[_shapes(batch)]) < _RUNS_OF_A_SHAPE:
            alike.append(flops_of(traces[index], batch))
    flops = statistics.mean(statistics.mean(counts[_shapes(batch)]) for batch in batches)
    return Work(flops, _rows(batches[0]), varies=any(count != flops for each in counts.values() for count in each))


def _first_batches(stream: Stream) -> list[Any]:
    """Without a short last one."""
    current = stream.upcoming()
    batches: list[Any] = []
    while len(batches) < _BATCHES and not current.ended:
        batches.append(current.peek())
        stream.moved(current.skip(1))
        stream.find_the_end()
    return batches[:-1] if current.ended and _rows(batches[-1]) < _rows(batches[0]) else batches


def _rows(batch: Any) -> int:
    return int(row_count(batch))


def _shapes(batch: Any) -> str:
    return str([tuple(each.shape) for each in components(batch)])
