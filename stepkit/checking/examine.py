"""The checks in order. Each function here is the work of one process, and yields what it has found so far."""

import dataclasses
import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from stepkit.base.errors import Diverged, StepkitError
from stepkit.base.log import logger
from stepkit.base.recipe import Recipe, make_part
from stepkit.base.typed.silence import BROADCAST, IDLE_OPTIMIZER
from stepkit.checking.checks import evaluation, gpu, replicas, resume, retracing
from stepkit.checking.checks.finite import non_finite_values
from stepkit.checking.checks.frozen import frozen_values
from stepkit.checking.checks.learning import Learning
from stepkit.checking.checks.stages import Stages
from stepkit.checking.findings import Finding, fault, in_words, warning
from stepkit.checking.probe import Probe, Subject, probing
from stepkit.checking.survey import Survey
from stepkit.children.reducers import Unreachable
from stepkit.children.setting import Setting
from stepkit.step.state.inventory import Key

_DATA = {"data": "training data", "eval_data": "evaluation data"}


@dataclass
class Examination:
    findings: list[Finding] = field(default_factory=list)
    done: set[str] = field(default_factory=set)  # The checks that have run to their end.
    idle: dict[str, str] = field(default_factory=dict)  # Why a check has nothing to look at, or could not tell.
    doing: str = "training a few steps"
    refusal: str | None = None  # The recipe could not be made from what it was given.
    unbroken: resume.Ending | None = None
    fingerprints: dict[str, list[str]] = field(default_factory=dict)
    mistakes: set[tuple[str, str]] = field(default_factory=set)  # The name and subject of each that is told.

    def has_fault(self, check: str) -> bool:
        return any(each.check == check and each.severity == "fault" for each in self.findings)

    def mistaken(self, name: str) -> set[str]:
        return {subject for its_name, subject in self.mistakes if its_name == name}

    def now(self, doing: str) -> "Examination":
        self.doing = doing
        return self

    @contextmanager
    def blaming(self, check: str, preface: str = "") -> Iterator[None]:
        """An error is a fault of that check."""
        try:
            yield
        except Exception as error:
            frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
            is_input = isinstance(error, StepkitError) and any(each.f_code is make_part.__code__ for each in frames)
            if (is_input or isinstance(error, Unreachable)) and not self.done:
                self.refusal = str(error)
            self.findings.append(fault(check, preface + in_words(error)))


def examine(setting: Setting, scratch: Path) -> Iterator[Examination]:
    """It needs two logical CPU devices."""
    found = Examination()
    with found.blaming("runs"):
        with _warnings_into(found, of_a_run=True), suppress(Diverged):  # The check for that tells more.
            found.unbroken = resume.short_run(setting.recipe(), scratch / "unbroken")
        yield found.now("reading the data")
        subject = _subject(setting.recipe())
        found.fingerprints = _fingerprints(subject)
        found.findings += retracing.in_the_data(subject.data)
        if subject.eval_data is None:
            found.idle["evaluation"] = "The recipe has no eval_data."
        else:
            run = found.unbroken.folder if found.unbroken else None
            found.findings += evaluation.seen_examples(subject.data, subject.eval_data, run)
        yield found.now("looking at the step on one device")
        with _warnings_into(found, of_a_run=False):  # A later stage may have its own mistakes.
            epochs = _on_one_device(found, subject, resume.changes_in(found.unbroken) if found.unbroken else set())
        found.done.add("runs")
        if found.unbroken is None and not found.has_fault("finite"):
            found.findings.append(fault("finite", "Training diverged in its first steps. Lower the learning rate."))
        if found.has_fault("finite") or found.has_fault("frozen") or found.mistaken(BROADCAST):
            found.idle["replicas"] = "Another fault would make any two replicas differ. Mend that, and check again."
        else:
            yield found.now("comparing one replica with two")
            _on_two_replicas(found, subject, sorted({epochs[0], epochs[-1]}))
    yield found


def examine_resume(setting: Setting, found: Examination) -> Iterator[Examination]:
    """In a process that shares nothing with that of `examine`."""
    assert found.unbroken is not None
    folder = found.unbroken.folder.with_name("resumed")
    with found.blaming("resume", "A resume fails: "):
        resume.copy_to_its_middle(found.unbroken.folder, folder)
        resumed = resume.short_run(setting.recipe(), folder)
        for part, fingerprints in _fingerprints(_subject(setting.recipe())).items():
            found.findings += resume.unrepeated_data(_DATA[part], found.fingerprints[part], fingerprints)
        is_explained = found.has_fault("resume") or found.has_fault("frozen")
        found.findings += resume.unequal_endings(found.unbroken, resumed, is_explained=is_explained)
        found.done.add("resume")
    yield found


def _subject(recipe: Recipe) -> Subject:
    evaluates = recipe.eval_data is not None and make_part(recipe, "eval_data") is not False
    return Subject(recipe, Survey(recipe, "data"), Survey(recipe, "eval_data") if evaluates else None)


def _fingerprints(subject: Subject) -> dict[str, list[str]]:
    return {part: survey.fingerprints for part in _DATA if (survey := getattr(subject, part))}


def _on_one_device(found: Examination, subject: Subject, changed_in_a_run: set[Key]) -> list[int]:
    """Gives the epochs that it has looked at."""
    epochs = [1]
    with probing(subject) as probe:
        if probe.record.start_epoch is not None:
            stages = Stages(subject)
            found.findings += stages.findings()
            epochs = stages.epochs()
        learning = Learning(probe, subject, changed_in_a_run)
        for epoch in epochs:
            if epoch > 1:
                learning.enter(epoch)
            _look_at_stage(found, probe, subject)
            if found.has_fault("finite"):
                break
            learning.observe()
        else:
            found.findings += learning.findings(found.mistaken(IDLE_OPTIMIZER))
            found.done.add("learning")
    found.done |= {"frozen", "finite", "retracing", "gpu", *(["evaluation"] if subject.eval_data else [])}
    return epochs


def _look_at_stage(found: Examination, probe: Probe, subject: Subject) -> None:
    found.findings += (*resume.unsavable_state(probe), *gpu.gpu_risks(probe, subject))
    for plan, data in zip(probe.plans, filter(None, [subject.data, subject.eval_data]), strict=True):
        found.findings += (*frozen_values(plan), *non_finite_values(probe, plan, data))
        if not plan.task.is_training:
            found.findings += evaluation.changed_state(probe, plan, data)
    found.findings += retracing.in_the_step(probe, subject)


def _on_two_replicas(found: Examination, subject: Subject, epochs: list[int]) -> None:
    subject, exact = dataclasses.replace(subject, eval_data=None), {"precision": "float32", "batch_norm": "synced"}
    with (
        found.blaming("replicas", "On two replicas the step fails: "),
        gpu.noting_refused_collectives() as refused,
        probing(subject, **exact) as one,
        probing(subject, devices="cpu:2", **exact) as two,
    ):
        for epoch in epochs:
            for probe in (one, two) if epoch > 1 else ():
                probe.enter(epoch)
            drifts = list(replicas.drifting_variables(two, subject.data))
            found.findings += drifts or replicas.unequal_updates(one, two, subject.data)
            for probe in (one, two):
                probe.training.forget()
            if found.has_fault("replicas"):
                break
        found.findings += refused
        found.done.add("replicas")


@contextmanager
def _warnings_into(found: Examination, *, of_a_run: bool) -> Iterator[None]:
    """Mistakes, and the other warnings of a run unless a check tells more. A filter outlasts a run's own handlers."""

    def note(record: logging.LogRecord) -> bool:
        if mistake := getattr(record, "mistake", None):
            # A probe has no hooks, so `Learning` is the better judge of its optimizers.
            is_new = mistake[:2] not in found.mistakes and not mistake.has_check
            if is_new and (of_a_run or mistake.name != IDLE_OPTIMIZER):
                found.mistakes.add(mistake[:2])
                found.findings.append(fault("learning", record.getMessage()))
        elif of_a_run and record.levelno >= logging.WARNING and not hasattr(record, "has_check"):
            found.findings.append(warning("runs", record.getMessage()))
        return True

    logger.addFilter(note)
    try:
        yield
    finally:
        logger.removeFilter(note)
