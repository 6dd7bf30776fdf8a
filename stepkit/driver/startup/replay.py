"""Brings the data back to where a checkpoint left it."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stepkit.base.errors import in_brief
from stepkit.base.log import logger
from stepkit.data import resuming
from stepkit.data.passes import CannotJump
from stepkit.data.stream import Position, Stream
from stepkit.driver.job import Job
from stepkit.driver.progress import Progress
from stepkit.report import text
from stepkit.report.displays.display import Activity

_PATIENCE_SECONDS = 60.0
_SETTLING_SECONDS = 3.0  # The first batches are slow while buffers fill.
_FIX = "stepkit.Arrays resumes at once, and stepkit.EachPass replays one pass at most."

Remake = Callable[[], Stream]  # For a second try.


def resumed(job: Job, stream: Stream, remake: Remake, target: Position, state: Any, iteration: int) -> Stream:
    """`stream` or a new one, at `target`. It returns early on a signal, and then the stream is of no use."""
    is_exact, why, has_jumped = True, None, False
    if state is not None and not resuming.starts_the_next_pass(stream, target):
        stream, is_exact, why = _jumped(stream, remake, target, state)
        has_jumped = why is None
    if has_jumped:
        at = stream.current
        total = (target.passes - stream.passes) * (at.length or at.offset) + target.offset - at.offset
    else:
        total = target.offset if stream.passes_are_independent else iteration
    _replay(job, stream, target, total, why, is_told=not has_jumped or total > 1)
    if not job.interrupts.signalled and not (is_exact and resuming.is_at(stream, target)):
        logger.warning(
            "The data did not come back to the batch at which the run was saved, so it continues, but not exactly. "
            "Unless the data has changed, its pipeline does not repeat: build it inside the recipe's data "
            "function, seed it (stepkit.EachPass gives a seed), and keep random ops out of parallel maps."
        )
    return stream


def _jumped(stream: Stream, remake: Remake, target: Position, state: Any) -> tuple[Stream, bool, str | None]:
    """Also whether it may be exact, and why it has to be replayed from the start if it has."""
    if "why" in state:
        return stream, True, state["why"]
    undo = resuming.snapshot_of_source(stream)

    def start_over() -> Stream:
        stream.release()
        stream.opened = None
        return _remade(remake, undo)

    try:
        if resuming.jump(stream, target, state):
            return stream, True, None
        stream = start_over()
        if resuming.begins_as_before(stream, target, state):
            return stream, True, "its batches depend on those before them, and it has no get_state and set_state"
        resuming.jump(stream, target, state)
        return stream, False, None
    except CannotJump as why:
        return start_over(), True, str(why)
    except Exception as error:  # It may count on each batch being loaded. A fault of another kind comes again.
        return start_over(), True, f"skipping them raises {in_brief(error)}"


def _remade(remake: Remake, undo: Callable[[], None]) -> Stream:
    undo()
    stream = remake()
    undo()  # To make it may change a ready-made source once more, as `fit` does with `on_epoch_end`.
    return stream


def _replay(job: Job, stream: Stream, target: Position, total: int, why: str | None, *, is_told: bool) -> None:
    display, began = job.reporter.display, time.monotonic()
    done, has_warned = 0, False
    for skipped in resuming.replay(stream, target):
        if job.interrupts.signalled:
            return
        if stream.current.skips_freely or not (is_told and skipped):
            continue
        if not done:
            reason = f", since {why}" if why else ""
            logger.info(f"Replaying {total:,} batches of the data to reach the saved position{reason}.")
            if stream.reads_the_model:
                logger.warning(
                    "The data is replayed with the restored weights. If it reads the model and keeps state of its "
                    "own, the run does not continue exactly: give its iterator get_state and set_state."
                )
        done += skipped
        seconds = time.monotonic() - began
        left = seconds * max(0, total - done) / done
        if not has_warned and seconds > _SETTLING_SECONDS and seconds + left > _PATIENCE_SECONDS:
            logger.warning(f"Replaying the data will take about {text.duration(left)} more. {_FIX}")
            has_warned = True
        if display.wants_activity():
            display.activity(Activity("replaying data", done, total, None, left))


def resumed_evaluations(job: Job, stream: Stream, remake: Remake, progress: Progress, state: Any) -> Stream:
    display, done = job.reporter.display, 0
    count = sum(map(job.parts.listener.wants_evaluation, range(1, progress.epochs + 1)))
    if resuming.can_jump_evaluations(stream, count, state):
        undo = resuming.snapshot_of_source(stream)
        with suppress(Exception):  # As for training.
            if resuming.jump_evaluations(stream, count, state):
                return stream
        stream = _remade(remake, undo)
    for skipped in resuming.replay_evaluations(stream, count, job.options.eval_steps, state):
        if job.interrupts.signalled:
            break
        done += skipped
        if display.wants_activity():
            display.activity(Activity("replaying evaluation data", done, None))
    return stream
