"""Tracing or compiling that goes on from batch to batch. `stages.py` looks from epoch to epoch."""

from collections.abc import Iterator, Sequence

from stepkit.checking.findings import Finding, fault
from stepkit.checking.probe import Probe, Subject
from stepkit.checking.survey import Survey
from stepkit.compat import patches
from stepkit.compat.in_tensorflow import tf_graphs
from stepkit.step.state.inventory import rolled_back

_LEAST_BATCHES = 4
_MANY_SHAPES = 20
_FIX = "Make it once, and pass it tensors of one shape, or give it an input_signature."


def in_the_data(data: Survey) -> Iterator[Finding]:
    if function := _traced_each_time(data.recent_traces):
        yield fault("retracing", f"The data traces the tf.function {function} anew for each batch. {_FIX}")


def in_the_step(probe: Probe, subject: Subject) -> Iterator[Finding]:
    traces = []
    with rolled_back(probe.inventory):
        for at in range(_LEAST_BATCHES):
            with patches.noting_traces() as names:
                probe.run(subject.data.batches[0], at)
            traces.append(names)
    where = probe.training.task.title
    if function := _traced_each_time(traces):
        yield fault("retracing", f"Through py_function, {where} traces {function} anew at each step. {_FIX}")
    if uses_xla(probe, subject) and len(subject.data.shapes) >= _MANY_SHAPES:
        yield fault(
            "retracing",
            f"The batches have {len(subject.data.shapes):,} shapes or more, and XLA compiles {where} anew for each "
            "that it takes. Pad them to a few lengths, or use the graph plan and no jit_compile.",
        )


def uses_xla(probe: Probe, subject: Subject) -> bool:
    is_asked = subject.recipe.options.plan in ("xla", "fused")
    return is_asked or any(map(tf_graphs.must_compile, probe.training.first_trace().nodes()))


def _traced_each_time(traces: Sequence[list[str]]) -> str | None:
    """One may be missing, since the end of a pass makes no batch."""
    firsts = [names[0] for names in traces if names]
    return firsts[-1] if len(firsts) >= max(_LEAST_BATCHES, len(traces) - 1) else None
