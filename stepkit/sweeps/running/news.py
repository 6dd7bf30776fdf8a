"""What a sweep says while its trials run."""

from collections.abc import Sequence

from stepkit.base.log import logger
from stepkit.report import text
from stepkit.sweeps.causes import warnings_in
from stepkit.sweeps.goal import Goal
from stepkit.sweeps.trial_run import TrialRun


class News:
    def __init__(self, goal: Goal) -> None:
        self._goal = goal
        self._awaited: set[str] = set()

    def started(self, run: TrialRun, gpu: str | None) -> None:
        verb = "continued" if run.metadata else "started"
        logger.info(f"{verb:<9}  {run.name}" + ("" if gpu is None else f"  on GPU {gpu}"))

    def ended(self, run: TrialRun, seconds: float) -> None:
        for warning in warnings_in(run.output):  # The reporter shows each once, however many trials have it.
            logger.warning(warning)
        value = self._goal.value(run)
        result = run.cause or ("" if value is None else f"{self._goal.metric} {text.number(value)}")
        logger.info("  ".join(filter(None, [f"{run.status:<9}", run.name, result, f"({text.duration(seconds)})"])))

    def progress(self, runs: Sequence[TrialRun], total: int) -> None:
        epochs = ", ".join(str(len(run.rows) + (not _is_trained(run))) for run in runs if run.status == "running")
        done = sum(not run.is_left for run in runs)
        logger.info(f"trials (in epoch {epochs})" if epochs else "trials", extra={"progress": (done, total)})

    def in_use(self, run: TrialRun) -> None:
        if run.name not in self._awaited:
            self._awaited.add(run.name)
            logger.info(f"{run.path} is in use by another process. Waiting for that one to end.")

    def leaving(self, count: int) -> None:
        logger.info(f"Waiting for {text.counted(count, 'trial')} to save.")


def _is_trained(run: TrialRun) -> bool:
    return bool(run.rows) and run.is_last(run.rows[-1])
