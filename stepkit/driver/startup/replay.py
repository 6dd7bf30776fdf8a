"""Brings the data back to where a checkpoint left it."""

import time

from stepkit.base.log import logger
from stepkit.data.stream import Position, Stream
from stepkit.driver.job import Job
from stepkit.driver.progress import Progress
from stepkit.report import text
from stepkit.report.display import Activity

_PATIENCE_SECONDS = 60.0
_SETTLING_SECONDS = 3.0  # The first batches are slow while buffers fill.
_FIX = "stepkit.Arrays resumes at once, and stepkit.EachPass replays one pass at most."


def replay(job: Job, stream: Stream, target: Position, iteration: int) -> None:
    """Returns early on a signal, and then the stream is of no use."""
    display, began = job.reporter.display, time.monotonic()
    total = target.offset if stream.passes_are_independent else iteration
    done, has_warned = 0, False
    for skipped in stream.seek(target):
        if job.interrupts.signalled:
            return
        if not done and not stream.current.skips_freely:
            logger.info(f"Replaying {total:,} batches of the data to reach the saved position.")
        done += skipped
        seconds = time.monotonic() - began
        left = seconds * max(0, total - done) / done
        if not has_warned and seconds > _SETTLING_SECONDS and seconds + left > _PATIENCE_SECONDS:
            logger.warning(f"Replaying the data will take about {text.duration(left)} more. {_FIX}")
            has_warned = True
        if not stream.current.skips_freely and display.wants_activity():
            display.activity(Activity("replaying data", done, total, None, left))
    if not stream.is_at(target):
        logger.warning(
            "The data did not come back to the batch at which the run was saved, so it continues, but not exactly. "
            "Unless the data has changed, its pipeline does not repeat: build it inside the recipe's data "
            "function, seed it (stepkit.EachPass gives a seed), and keep random ops out of parallel maps."
        )


def replay_evaluations(job: Job, stream: Stream, progress: Progress) -> None:
    display, done = job.reporter.display, 0
    count = sum(map(job.parts.listener.wants_evaluation, range(1, progress.epochs + 1)))
    for skipped in stream.replay_evaluations(count, job.options.eval_steps):
        if job.interrupts.signalled:
            return
        done += skipped
        if display.wants_activity():
            display.activity(Activity("replaying evaluation data", done, None))
