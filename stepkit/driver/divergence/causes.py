"""Takes apart the step that went wrong, and says what was not finite in it and what to do."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stepkit.base.epoch import Values
from stepkit.base.errors import some_of
from stepkit.driver.divergence.flaws import Flaw, Flaws
from stepkit.driver.divergence.inputs import Culprit, culprit_in
from stepkit.driver.divergence.replay import Moment
from stepkit.driver.step_runner import StepRunner
from stepkit.optimize.monitoring.observing import values_of
from stepkit.plans.xla.understudy import Understudy
from stepkit.report import text

_HUGE = 1e4  # For a weight.
_MOST_NAMES = 3
_OPS = "a log, a root, a division or an exp"


class Inquest:
    def __init__(self, runner: StepRunner, has_happened: Callable[[], bool], *, counts_skipped: bool) -> None:
        self._runner, self._has_happened = runner, has_happened
        self._flaws = Flaws(runner.inventory, counts_skipped=counts_skipped)
        self._understudy = Understudy(runner.training, self._flaws.noting)

    def finding(self, moment: Moment, before_each_try: Callable[[], None]) -> str | None:
        """The cause and the fix, or None if the step goes well."""

        def spoils(batch: Any) -> bool:
            moment.come_back()
            before_each_try()
            self._flaws.take_first()
            self._understudy.task.reset()
            self._understudy.run(batch, moment.step - 1)
            return self._has_happened()

        if not spoils(moment.batch):
            return None
        flaw, logged, weight = self._flaws.take_first(), self._understudy.task.read(), self._runner.health.first_bad()
        culprit = culprit_in(moment.batch, spoils)
        moment.come_back()
        losses = [] if flaw and not flaw.is_in_gradient else _new_flaws(logged, self._runner.training.task.read())
        facts = [_of_input(culprit, moment)] if culprit else []
        facts += [f"'{name}' is {logged[name]}" for name in losses]
        facts.append(_of_update(flaw) if flaw else f"{weight} is assigned a value that is not finite")
        return f"{'; '.join(facts)}. {self._fix(culprit, losses, flaw)}"

    def _fix(self, culprit: Culprit | None, losses: list[str], flaw: Flaw | None) -> str:
        if culprit:
            mask = " A tf.where on the result does not stop it in the gradient." * bool(flaw and not losses)
            return f"Clean the data, or replace such values before they are used.{mask}"
        sizes = {key: _largest(each) for key, each in self._runner.health.weights().items()}
        if (largest := max(sizes, key=sizes.__getitem__, default=None)) is not None and sizes[largest] > _HUGE:
            return (
                f"Before it, {largest} already held values as large as {text.number(sizes[largest])}. "
                "Lower the learning rate, or clip the gradients."
            )
        if flaw is None:
            return "No optimizer did that, so look at what the step assigns to it, and at the size of the inputs."
        if not flaw.is_in_gradient:
            return "Lower the learning rate, and check its schedule and the optimizer's epsilon."
        where = f"for {_OPS} out of range" if losses else f"for {_OPS} with no slope there, such as tf.norm at 0"
        return f"The batch holds no NaN or inf that is to blame. Look {where}, and at the size of the inputs."


def _new_flaws(logged: Values, earlier: Values) -> list[str]:
    """The losses that are not finite. Where none is named so, other values, unless the run had lived with them."""
    flawed = [name for name, value in logged.items() if not math.isfinite(value)]
    new = [name for name in flawed if math.isfinite(earlier.get(name, 0))]
    if any("loss" in name.lower() for name in logged):
        return [name for name in new if "loss" in name.lower()] or [name for name in flawed if "loss" in name.lower()]
    return new[:_MOST_NAMES]


def _of_input(culprit: Culprit, moment: Moment) -> str:
    row = "" if culprit.row is None else f" in row {culprit.row:,}"
    if culprit.row is not None and moment.examples is not None:
        row += f" (example {moment.examples[culprit.row]:,} of the arrays)"
    return f"the input {culprit.key} holds {culprit.value}{row}"


def _of_update(flaw: Flaw) -> str:
    names = some_of(flaw.variables, _MOST_NAMES)
    if flaw.is_in_gradient:
        return f"the gradient that '{flaw.optimizer}' gets is not finite for {names}"
    return f"the gradients are finite, but the update by '{flaw.optimizer}' is not, for {names}"


def _largest(variable: tf.Variable) -> float:
    return float(tf.reduce_max(tf.abs(values_of([variable])[0])))
