"""Values that are not finite, and the op that made the first of them."""

import itertools
import math
import re
import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from stepkit.base.errors import some_of
from stepkit.base.frames import last_place
from stepkit.checking.findings import Finding, fault
from stepkit.checking.probe import Probe, values_of
from stepkit.checking.survey import Survey
from stepkit.compat.functions import functions_run_eagerly
from stepkit.compat.in_tensorflow import tf_graphs
from stepkit.data.batches import as_tensors, components
from stepkit.plans.graph import GraphPlan

_LEAST_STEPS, _STEPS, _SECONDS = 9, 40, 3.0
_WRITING_OP = re.compile("Assign.*VariableOp|Resource(Sparse)?Apply.*|ResourceScatter.*")
_FIXES = {
    "Log|Sqrt|Rsqrt|Pow|Acos|Asin|Atanh|Xlog": "Keep its argument in range, with a small constant or tf.clip_by_value.",
    "Div|Reciprocal|Mean": "Add a small constant to the divisor, or use tf.math.divide_no_nan.",
    "Exp": "Clip its argument, or use a loss that takes logits.",
    "": "If the values grow from step to step, lower the learning rate or clip the gradients.",
}


def non_finite_values(probe: Probe, plan: GraphPlan, data: Survey) -> Iterator[Finding]:
    """It leaves the step as it was."""
    odd = [(batch, 0) for batch in data.odd_batches.values()]
    needed = [(data.batches[0], at) for at in probe.moments() if at] if plan.task.is_training else []
    early = list(zip(itertools.cycle(data.batches), range(_STEPS if plan.task.is_training else len(data.batches))))
    began_bad, restore, deadline = _bad_names(probe, plan), plan.first_trace().snapshot(), time.monotonic() + _SECONDS
    in_time = itertools.takewhile(lambda each: each[1] < _LEAST_STEPS or time.monotonic() < deadline, early)
    for batch, at in itertools.chain(in_time, odd, needed):
        probe.set_counter(at)
        undo = plan.first_trace().snapshot()
        probe.run(batch, at, plan)
        if bad := [name for name in _bad_names(probe, plan) if name not in began_bad]:
            undo()
            yield fault("finite", f"{plan.task.title} makes {some_of(bad, 3)} non-finite. {_cause(plan, batch, at)}")
            break
    restore()
    plan.task.reset()


def _bad_names(probe: Probe, plan: GraphPlan) -> list[str]:
    logged = [f"'{name}'" for name, value in plan.task.read().items() if not math.isfinite(value)]
    state = values_of(probe.weights_and_statistics())
    return logged + [str(key) for key, value in state.items() if _flaw_of(value)]


def _cause(plan: GraphPlan, batch: Any, at: int) -> str:
    """Repeats the step eagerly."""
    batch = as_tensors(batch)
    provenance = _Provenance(components(batch))
    plan.task.reseed(at)
    with functions_run_eagerly(), tf_graphs.watching_ops(provenance.follow):
        _, logged = plan.task.run(batch, lambda period: (at + 1) % period == 0)
    unknown = "No op of the step makes it, so look at the metric's result, or at the variables' first values."
    return provenance.first_written or provenance.cause_of(logged) or unknown


class _Origin(NamedTuple):
    cause: str
    is_constant: bool  # Such as the -inf of a mask, which is harmless until an op turns it into NaN.
    tensor: Any  # Held, so that its id is not used again.


class _Provenance:
    """Follows each non-finite tensor back to where it began, so that one that tf.where drops is not blamed."""

    def __init__(self, batch: list[tf.Tensor]) -> None:
        self.first_written: str | None = None  # The cause of the first that reached a variable.
        cause = "The batch itself holds NaN or inf. Clean the data, or replace those values before they are used."
        self._origins = {id(each): _Origin(cause, False, each) for each in batch if _flaw_of(each)}

    def cause_of(self, tensor: Any) -> str | None:
        return self._origins[id(tensor)].cause if id(tensor) in self._origins else None

    def follow(self, op_type: str, inputs: Any, outputs: Any, is_traced: bool) -> None:
        if is_traced:
            return
        if _WRITING_OP.fullmatch(op_type):
            self.first_written = self.first_written or next(filter(None, map(self.cause_of, inputs)), None)
        for output in filter(_flaw_of, outputs):
            self._origins[id(output)] = self._origin_of(output, op_type, inputs)._replace(tensor=output)

    def _origin_of(self, output: tf.Tensor, op_type: str, inputs: Any) -> _Origin:
        flaw, flawed = _flaw_of(output), list(filter(_flaw_of, inputs))
        known = [(self._origins[id(each)], _flaw_of(each)) for each in flawed if id(each) in self._origins]
        known.sort(key=lambda pair: (pair[1] != flaw, pair[0].is_constant))
        if known and (known[0][1] == flaw or not known[0][0].is_constant):
            return known[0][0]
        is_constant = flaw == "inf" and (bool(flawed) or op_type in ("_EagerConst", "ReadVariableOp"))
        return _Origin(_blame(op_type, flaw), is_constant, output)


def _blame(op_type: str, flaw: str | None) -> str:
    stack = traceback.extract_stack()
    rules = (re.fullmatch(r"_(\w+)Grad", each.name) for each in stack if each.filename.endswith("_grad.py"))
    rule = next(filter(None, rules), None)
    op = op_type if rule is None else f"{op_type}, in the gradient of {rule[1]}"
    fix = next(fix for ops, fix in _FIXES.items() if re.search(ops, op))
    return f"The first op to give {flaw} is {op}{last_place((each.filename, each.lineno) for each in stack)}. {fix}"


def _flaw_of(value: Any) -> str | None:
    if not isinstance(value, np.ndarray | tf.Tensor) or not _is_floating(value):
        return None
    array = np.asarray(value)
    return None if np.isfinite(array).all() else "NaN" if np.isnan(array).any() else "inf"


def _is_floating(value: Any) -> bool:
    return bool(tf.as_dtype(value.dtype).is_floating)
