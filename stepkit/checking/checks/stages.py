"""What `start_epoch` does to a step over a whole run."""

import math
from collections.abc import Iterator

from stepkit.base.errors import some_of
from stepkit.checking.checks.frozen import contents_of
from stepkit.checking.checks.resume import attributes_that_differ
from stepkit.checking.findings import Finding, fault, warning
from stepkit.checking.probe import Subject, probing
from stepkit.step.state.settings import Settings

_OPEN_ENDED_EPOCHS = 10  # For a recipe that leaves its length to the command line.
_MOST_EPOCHS = 200
_MOST_STAGES = 4
_FEW_RETRACES, _MANY_RETRACES = 3, 20


class Stages:
    """Calls it for one epoch after another, on a step of its own that does not train."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._last = _last_epoch(subject)
        self._changes: dict[int, dict[str, object]] = {}  # The attributes that each epoch has changed.
        self._lost: list[str] = []  # Those that a resume in the last epoch would get wrong.
        self._go_through()

    def epochs(self) -> list[int]:
        """Those worth a look: where more changes than a number that is annealed, and the last."""
        is_few = len(self._changes) <= _MOST_STAGES
        turns = [
            epoch
            for epoch, changes in self._changes.items()
            if is_few or not all(isinstance(value, float) for value in changes.values())
        ]
        return sorted({1, *turns[:_MOST_STAGES], self._last})

    def findings(self) -> Iterator[Finding]:
        if self._lost:
            yield fault(
                "resume",
                f"A run that resumes in epoch {self._last} has another {some_of(self._lost)} than an unbroken one, "
                "since start_epoch relies on its earlier calls. Let it depend on the number alone: >= 3, not == 3.",
            )
        if len(self._changes) >= min(_MANY_RETRACES, max(_FEW_RETRACES, self._last - 1)):
            yield (fault if len(self._changes) >= _MANY_RETRACES else warning)(
                "retracing",
                f"start_epoch changes {some_of(name for each in self._changes.values() for name in each)} epoch after "
                "epoch, and each time the step is traced anew. Keep the value in a tf.Variable, and assign that.",
            )

    def _go_through(self) -> None:
        with probing(self._subject) as unbroken:
            step = unbroken.record.step
            for epoch in sorted({*range(2, min(self._last, _MOST_EPOCHS)), self._last} - {1}):
                before = Settings(step)
                unbroken.runner.start_epoch(epoch)
                if changes := Settings(step).changed_since(before):
                    self._changes[epoch] = changes
            if not self._changes:
                return
            with probing(self._subject) as resumed:
                for epoch in sorted({*unbroken.runner.rebuilt_in, self._last} - {1}):
                    resumed.runner.start_epoch(epoch)
                lost = attributes_that_differ(*(Settings(each).plain_values() for each in (step, resumed.record.step)))
                if lost and contents_of(unbroken.training.first_trace()) != contents_of(resumed.training.first_trace()):
                    self._lost = lost


def _last_epoch(subject: Subject) -> int:
    options = subject.recipe.options
    length = options.steps_per_epoch or subject.data.length
    by_steps = options.steps and length and math.ceil(options.steps / length)
    planned = min(filter(None, [options.epochs, by_steps]), default=1)
    return _OPEN_ENDED_EPOCHS if (options.epochs, options.steps) == (1, None) else planned
