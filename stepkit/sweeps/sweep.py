"""A sweep from its start to its report."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stepkit.base.errors import StepkitError, some_of
from stepkit.base.log import logger
from stepkit.base.typed.spans import parse_duration
from stepkit.base.urls import without_secrets
from stepkit.driver.interrupts import Request
from stepkit.driver.startup.changes import source_digest
from stepkit.report import text
from stepkit.store.places.place import place_of
from stepkit.sweeps.folder import SweepFolder, opened
from stepkit.sweeps.goal import Goal
from stepkit.sweeps.grid import Grid
from stepkit.sweeps.quoting import as_typed
from stepkit.sweeps.results.ranking import ranking
from stepkit.sweeps.results.report import SweepReport
from stepkit.sweeps.running.process import TrainCommand
from stepkit.sweeps.running.runner import Runner, Source
from stepkit.sweeps.running.slots import Slots
from stepkit.sweeps.search.search import Search, searched_axes
from stepkit.sweeps.space.space import Space
from stepkit.sweeps.space.trial import flat_settings
from stepkit.sweeps.trial_run import TrialRun

_BEST = "best"  # The folder in which the last line's command trains.


@dataclass(frozen=True)
class Sweep:
    space: Space
    command: TrainCommand
    source: Path  # The recipe's file.
    run_dir: str
    slots: Slots
    proposals: int | None  # None for a grid.
    prunes: bool

    def run(self) -> SweepReport:
        """All that can be refused is refused before the folder is touched."""
        options, path = self.space.example.options, _local(self.run_dir)
        goal, digest = Goal(options.best), source_digest(self.source)
        open_source = self._source_of_trials(goal)
        with opened(path, self.space.varying, fresh=options.fresh) as folder:
            source = open_source(folder)
            goal.require_known(source.runs)
            slots = replace(self.slots, count=min(self.slots.count, source.total))  # Idle ones would hold cores.
            _announce(source, folder, slots)
            seconds = parse_duration("max_time", options.max_time)
            request = Runner(source, goal, folder, self.command, slots, seconds).run()
            goal.require_known(source.runs)
        _warn_of_other_code(source.runs, digest, self.source)
        return self._report(source, goal, path, request)

    def _source_of_trials(self, goal: Goal) -> Callable[[SweepFolder], Source]:
        if self.proposals is None:
            return functools.partial(Grid, self.space.grid({}))
        return functools.partial(Search, self.space, searched_axes(self.space), goal, self.proposals, self.prunes)

    def _report(self, source: Source, goal: Goal, path: Path, request: Request | None) -> SweepReport:
        def command_for(run: TrialRun) -> str:
            return as_typed(["stepkit", *self.command.words(run, path / _BEST / run.name)])

        seeds = [axis.field.key for axis in self.space.swept if axis.field.is_seed]
        found = ranking(source.runs, goal, seeds, command_for)
        is_left = any(run.is_left for run in source.runs) or (request is not None and len(source.runs) < source.total)
        if is_left:
            status: str = request.status if request else "paused"
        else:
            status = "finished" if found["best"] else "failed"
        return SweepReport(recipe=self.command.recipe, folder=str(path), status=status, **found)


def _announce(source: Source, folder: SweepFolder, slots: Slots) -> None:
    done = sum(not run.is_left and not run.trial.refusal for run in source.runs)
    before = f" Done before: {done}." if done else ""
    logger.info(f"{text.counted(source.total, 'trial')} in {folder.path}, {slots}.{before}")
    if others := set(folder.earlier) - {run.name for run in source.runs}:
        logger.info(f"Left as they are, and not ranked: {text.counted(len(others), 'trial')} with other settings.")


def _local(run_dir: str) -> Path:
    if not isinstance(place := place_of(run_dir), Path):
        raise StepkitError(f"{without_secrets(run_dir)} is a URL, but a sweep needs a disk. Give --run-dir a folder.")
    return place


def _warn_of_other_code(runs: Sequence[TrialRun], digest: str, source: Path) -> None:
    """Each trial reads the files anew, so an edit shows in those that start after it."""
    if stale := [run.name for run in runs if run.metadata and not _is_as_now(run, digest)]:
        logger.warning(
            f"Another version of {source} or of its config trained {some_of(stale, 3)}. Remove the folder of a "
            "trial to train it anew, or pass --fresh for all."
        )


def _is_as_now(run: TrialRun, digest: str) -> bool:
    recorded = flat_settings("config", run.metadata.get("config"))
    has_its_config = all(run.trial.settings.get(key) == value for key, value in recorded.items())
    return has_its_config and (run.metadata.get("recipe") or {}).get("sha256", digest) == digest
