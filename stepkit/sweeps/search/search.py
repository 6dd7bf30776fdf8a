"""The trials of a search: first those that earlier starts left open, then new proposals."""

import math
from collections.abc import Hashable, Mapping, Sequence

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger
from stepkit.report import text
from stepkit.sweeps.folder import SweepFolder
from stepkit.sweeps.goal import Goal
from stepkit.sweeps.search.candidate import Candidate, Verdict
from stepkit.sweeps.search.study import Dimension, Study, Values
from stepkit.sweeps.space.axes import Axis
from stepkit.sweeps.space.ranges import Range
from stepkit.sweeps.space.space import Space
from stepkit.sweeps.space.trial import Trial, defining, digest, labels_of
from stepkit.sweeps.trial_run import TrialRun

_MOST_REPEATS = 100  # In a row. After that, the search has nothing new to try.
_JUDGED_BY = ("options.best", "options.epochs", "options.steps")


def searched_axes(space: Space) -> dict[str, Axis]:
    """By their labels. The seeds are not among them: the luckiest is not what is sought."""
    axes = {axis.field.key: axis for axis in space.swept if not axis.field.is_seed}
    if not axes:
        raise StepkitError(
            "--trials has nothing to search. Give a flag a range or several values: --lr log:1e-5..1e-2."
        )
    return dict(sorted((label, axes[key]) for key, label in labels_of(axes).items()))


class Search:
    def __init__(
        self, space: Space, axes: dict[str, Axis], goal: Goal, count: int, prunes: bool, folder: SweepFolder
    ) -> None:
        self._space, self._folder, self._goal, self._prunes = space, folder, goal, prunes
        self._axes = axes
        self._seeds = [list(space.choices[each.field.key]) for each in space.swept if each.field.is_seed]
        dimensions = {label: each.range or sorted(space.choices[each.field.key]) for label, each in self._axes.items()}
        self._count = int(min(count, math.prod(map(_size, dimensions.values()))))
        self._study = Study(folder.path, self._name(dimensions), dimensions, goal.direction)
        self._candidates: dict[Hashable, Candidate] = {}
        self._repeats = 0
        self.runs: list[TrialRun] = []
        self._recall()
        self._backlog = [each for each in self._candidates.values() if each.verdict is None]
        self._open: list[Candidate] = []
        self.total = self._count * math.prod(map(len, self._seeds))

    def more(self) -> Sequence[TrialRun]:
        while candidate := self._from_the_backlog() or self._proposed():
            self._open.append(candidate)
            self._goal.require_known(candidate.runs)
            self.review()
            if waiting := [run for run in candidate.runs if run.status == "waiting"]:
                return waiting
        return []

    def review(self) -> None:
        for candidate in list(self._open):
            if (verdict := candidate.judge(self._goal, prunes=self._prunes)) is not None:
                self._study.tell(candidate.trial.number, *verdict)
                self._open.remove(candidate)
                _close(candidate, verdict)

    def _name(self, dimensions: Mapping[str, Dimension]) -> str:
        """A study's results must be comparable, so whatever changes them begins another study."""
        settings = self._space.example.settings
        shared = {key: settings.get(key) for key in {*defining(settings), *_JUDGED_BY} - self._space.varying}
        spans = {label: repr(each) for label, each in dimensions.items()}
        return f"stepkit-{digest([shared, spans, self._seeds, self._prunes])}"

    def _recall(self) -> None:
        for record in self._study.records():
            known = len(self._candidates)
            if (candidate := self._candidate(record.user_attrs["values"])) is None:
                continue
            self._repeats = self._repeats + 1 if len(self._candidates) == known else 0
            state, is_over = record.state.name, not any(run.is_left for run in candidate.runs)
            if state == "RUNNING" and candidate.trial is None and candidate.verdict is None:
                candidate.open(self._study.reopen(record.number), record.last_step or 0)
            elif state == "RUNNING":
                self._study.tell(record.number, "FAIL")
            elif state == "PRUNED" or (state == "COMPLETE" and is_over):
                _close(candidate, (state, record.value if state == "COMPLETE" else None))
        for values in self._study.values_of_other_studies():
            if any(self._folder.find(trial) for trial in self._trials(values)):
                self._candidate(values)

    def _trials(self, values: Values) -> list[Trial]:
        point = {
            each.field.key: each.words_for(value) if each.range else self._space.choices[each.field.key][value]
            for each, value in ((self._axes[label], value) for label, value in values.items())
        }
        return self._space.grid(point)

    def _candidate(self, values: Values) -> Candidate | None:
        """None for a new one once there are enough."""
        trials = self._trials(values)
        if (key := trials[0].identity) not in self._candidates and len(self._candidates) < self._count:
            self._candidates[key] = Candidate(values, [TrialRun(each, self._folder) for each in trials])
            self.runs += self._candidates[key].runs
        return self._candidates.get(key)

    def _from_the_backlog(self) -> Candidate | None:
        if not self._backlog:
            return None
        if (candidate := self._backlog.pop(0)).trial is None:
            candidate.open(self._study.add(candidate.values))
        return candidate

    def _proposed(self) -> Candidate | None:
        """A proposal that was made before gets the same answer, and does not count."""
        while (known := len(self._candidates)) < self._count and self._repeats < _MOST_REPEATS:
            trial, values = self._study.ask()
            candidate = self._candidate(values)
            assert candidate is not None
            if len(self._candidates) > known:
                self._repeats = 0
                candidate.open(trial)
                return candidate
            self._repeats += 1
            self._study.tell(trial.number, *(candidate.verdict or ("FAIL", None)))
            if self._repeats == _MOST_REPEATS:
                logger.info(f"The search ends after {text.counted(known, 'proposal')}, since Optuna only repeats them.")
        return None


def _close(candidate: Candidate, verdict: Verdict) -> None:
    candidate.verdict = verdict
    if verdict[0] == "PRUNED":
        candidate.prune()


def _size(dimension: Dimension) -> float:
    return dimension.size if isinstance(dimension, Range) else len(dimension)
