"""Follows a run's steps, so that it can add to a `Diverged` where and why they went wrong."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from stepkit.base.errors import Diverged, StepkitError, in_brief
from stepkit.base.log import sending_messages_to
from stepkit.driver.divergence.anchor import Anchor, CannotReplay
from stepkit.driver.divergence.replay import STRAYS, Replay
from stepkit.driver.divergence.searches import Finding, in_skipped_updates, in_weights
from stepkit.driver.job import Job
from stepkit.driver.saving.checkpointing import GENERAL_FIX
from stepkit.driver.step_runner import StepRunner
from stepkit.step.state.newborn import noting_new_variables


class Witness:
    def __init__(self, job: Job, runner: StepRunner, startup_state: dict[str, Any]) -> None:
        self._job, self._runner, self._startup_state = job, runner, startup_state
        self._anchor: Anchor | None = None

    def note_state(self) -> None:
        """At the start of an epoch's steps, and after each save among them."""
        self._anchor = None  # Or there would be two in memory.
        if self._job.coordinator.size == 1:
            self._anchor = Anchor(self._job, self._runner, self._startup_state)

    def acquit_steps(self) -> None:
        """They have left the weights finite."""
        self._anchor = None

    @contextmanager
    def seeing_a_call(self) -> Iterator[None]:
        plan, anchor = self._runner.training, self._anchor
        with noting_new_variables(anchor.newborn) if anchor and plan.name == "eager" else nullcontext():
            yield
        if anchor is not None:
            anchor.landmarks.append((plan.done, plan.task.sums.totals))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except Diverged as error:
            health = self._runner.health
            if health.first_bad() or health.first_stalled():  # Or it is that of another run, inside a hook.
                self._explain(error)
            raise

    def _explain(self, error: Diverged) -> None:
        symptom = error.args[0]
        try:
            error.step, words = self._finding()
            error.args = (f"{symptom.removesuffix(GENERAL_FIX)} {words}",)
        except Exception as obstacle:  # Whatever it is, the divergence is the error to tell.
            is_worded = isinstance(obstacle, CannotReplay | StepkitError)
            why = str(obstacle).rstrip(".") if is_worded else f"it raised {in_brief(obstacle)}"
            error.args = (f"{symptom} A replay could not find the first bad step: {why}.",)

    def _finding(self) -> Finding:
        job, runner, anchor = self._job, self._runner, self._anchor
        if job.coordinator.size > 1:
            raise CannotReplay(
                "workers do not replay; continue a copy of the run in one process with as many devices "
                f"(--devices cpu:{job.strategy.num_replicas_in_sync}), which does"
            )
        if anchor is None:
            return Finding(None, "The steps had left it finite, so a hook, a callback or the evaluation assigned that.")
        start = f"step {anchor.iteration:,}" if anchor.iteration else "the start"
        job.reporter.display.line(f"Training has diverged. Replaying from {start} to find why; Ctrl-C skips that.")
        replay, search = Replay(job, runner, anchor), in_weights if runner.health.first_bad() else in_skipped_updates
        with sending_messages_to(logging.NullHandler()), replay.leaving_no_trace():
            step, words = search(runner, replay)
        if step is None:
            return Finding(None, words)
        doubt = f" The replay's values were not quite those of the run: {STRAYS}." * replay.has_strayed
        return Finding(step, f"A replay from {start} shows that it began at step {step:,}: {words}{doubt}")
