"""What works on a CPU and would fail, or crawl, on a GPU. These are warnings: they come from TensorFlow's source."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from stepkit.base.errors import some_of
from stepkit.checking.checks.retracing import uses_xla
from stepkit.checking.findings import Finding, warning
from stepkit.checking.probe import Probe, Subject
from stepkit.compat.advice import way_out
from stepkit.compat.all_reduces import noting_all_reduces
from stepkit.step.state.inventory import backing

_UNREPEATABLE_OP = "ResizeNearestNeighborGrad|CropAndResizeGrad.*|.*Bincount"
_SECOND_DERIVATIVE = re.compile(r"while_body_.*_grad_\d+.*_grad_\d+")
_NO_CUDNN = "Build the layer with use_cudnn=False."


def gpu_risks(probe: Probe, subject: Subject) -> Iterator[Finding]:
    messages = (*_int32_variables(probe), *_unrepeatable_ops(probe, subject), *_cudnn(probe, subject), *_waits(probe))
    return (warning("gpu", each) for each in messages)


@contextmanager
def noting_refused_collectives() -> Iterator[set[Finding]]:
    """Around the traces for several replicas."""
    found: set[Finding] = set()

    def note(value: Any) -> None:
        for dtype in {each.dtype for each in tf.nest.flatten(value) if tf.is_tensor(each)} & {tf.int32, tf.bfloat16}:
            message = f"The step all-reduces {dtype.name} values, which GPU collectives refuse. Cast them to float32."
            found.add(warning("gpu", message))

    with noting_all_reduces(note):
        yield found


def _int32_variables(probe: Probe) -> Iterator[str]:
    used = probe.training.first_trace().variables
    variables = probe.inventory.variables.items()
    if narrow := [key for key, each in variables if each.dtype == tf.int32 and id(each) in used]:
        yield (
            f"{some_of(narrow)} is an int32 variable. A GPU keeps those on the host, which rules out the plans xla "
            "and fused there. Make it int64."
        )


def _unrepeatable_ops(probe: Probe, subject: Subject) -> Iterator[str]:
    pattern = _UNREPEATABLE_OP + ("|MaxPool.*Grad.*" if uses_xla(probe, subject) else "")
    for op in sorted({op for plan in probe.plans for op in plan.first_trace().op_types if re.fullmatch(pattern, op)}):
        yield (
            f"On a GPU the op {op} raises under deterministic, and without that option a resume is not exact there. "
            f"To have both, {way_out(op)}."
        )


def _cudnn(probe: Probe, subject: Subject) -> Iterator[str]:
    layers = probe.inventory.layers
    rnns = [key for key, each in layers.items() if isinstance(each, keras.layers.LSTM | keras.layers.GRU)]
    if not (names := some_of(key for key in rnns if layers[key].use_cudnn is not False)):
        return
    libraries = (each.graph.as_graph_def().library for each in probe.training.first_trace().functions)
    if any(_SECOND_DERIVATIVE.search(called.signature.name) for each in libraries for called in each.function):
        yield f"On a GPU cuDNN runs {names}, and gives no second derivative, as a gradient penalty needs. {_NO_CUDNN}"
    if uses_xla(probe, subject):
        yield f"On a GPU cuDNN runs {names}, which XLA cannot compile. {_NO_CUDNN}"
    is_masked = any(isinstance(each, keras.layers.Masking) or getattr(each, "mask_zero", 0) for each in layers.values())
    if is_masked and any(map(_is_padded_on_the_left, tf.nest.flatten(subject.data.batches))):
        yield f"On a GPU cuDNN runs {names}, and takes only padding on the right. Pad with 'post'. Or: {_NO_CUDNN}"


def _is_padded_on_the_left(leaf: Any) -> bool:
    if not isinstance(leaf, np.ndarray) or leaf.ndim < 2 or leaf.dtype.kind not in "iuf" or not leaf.size:
        return False
    is_real = np.count_nonzero(leaf.reshape(*leaf.shape[:2], -1), axis=2)
    return bool(is_real[:, -1].all() and not is_real[:, 0].all())


def _waits(probe: Probe) -> Iterator[str]:
    if probe.record.iteration is None:
        return
    counter = backing(probe.record.iteration).handle
    for graph in (each.graph for each in probe.training.first_trace().functions):
        handles = {inner.op for outer, inner in graph.captures if outer is counter}
        branches = (op for op in graph.get_operations() if op.type in ("If", "StatelessIf"))
        if any(handles & _sources_of(op.inputs[0].op) for op in branches):
            yield (
                f"{probe.training.task.title} branches on its iteration variable, for which the host waits for a GPU "
                "at each step. Use self.every(k), or tf.where."
            )


def _sources_of(op: tf.Operation, depth: int = 5) -> set[tf.Operation]:
    return {op}.union(*(_sources_of(each.op, depth - 1) for each in op.inputs if depth))
