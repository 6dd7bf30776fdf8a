"""Runs side by side, in the order that `--sort` asks for."""

from collections.abc import Sequence
from dataclasses import dataclass

from stepkit.base.errors import StepkitError, listing, shown, suggestion
from stepkit.report.comparing.columns import (
    Column,
    best_columns,
    last_columns,
    metric_names,
    setting_columns,
    state_columns,
)
from stepkit.report.overview import Overview

Goal = tuple[str, str]  # min or max, and a metric.


@dataclass(frozen=True)
class Comparison:
    runs: list[Overview]
    columns: list[Column]
    shared: list[Column]  # The settings that do not differ.
    leading: str | None  # The metric that matters most.
    sorted_by: Column | None
    highest_first: bool

    def order(self) -> list[str]:
        """In words, if there is one."""
        if self.sorted_by is None:
            return []
        title = f"the last {self.sorted_by.title}" if self.sorted_by.kind == "last" else self.sorted_by.title
        return [f"Sorted by {title}, {'highest' if self.highest_first else 'lowest'} first."]

    def captions(self) -> list[str]:
        """What the figures were measured in."""
        remarks = []
        for name in metric_names(self.runs):
            captions = {run["captions"][name] for run in self.runs if name in run["captions"]}
            if len(captions) > 1:
                remarks.append(f"{name} was measured in {len(captions)} ways, whose figures cannot be compared.")
            elif captions:
                remarks.append(f"{name} is measured {captions.pop()}.")
        return remarks


def compare(runs: Sequence[Overview], sort: str | None = None, *, reverse: bool = False) -> Comparison:
    """`sort` is min:METRIC or max:METRIC, as for `--best`, or the title of a column."""
    goals = _goals_of(runs)
    if sort is None:
        return _compared(list(reversed(runs) if reverse else runs), goals)
    if goal := _goal_in(sort, goals, metric_names(runs)):
        goals, sort = [goal, *(each for each in goals if each != goal)], " ".join(goal)
    unsorted = _compared(list(runs), goals)
    column = _titled(sort, unsorted)
    highest_first, ranks = column.highest_first != reverse, column.ranks()
    sign = -1 if highest_first else 1
    order = sorted(range(len(runs)), key=lambda row: (ranks[row] is None, sign * (ranks[row] or 0)))
    return _compared([runs[row] for row in order], goals, sort, highest_first=highest_first)


def _compared(
    runs: list[Overview], goals: list[Goal], title: str | None = None, *, highest_first: bool = False
) -> Comparison:
    status, *progress = state_columns(runs)
    best = [column for goal in goals for column in best_columns(runs, *goal)]
    (differing, shared), last = setting_columns(runs), last_columns(runs)
    sorted_by = next(
        (each for each in (status, *best, *progress, *differing, *last, *shared) if each.title == title), None
    )
    # What the rows are sorted by stands next to the names, where no narrow terminal parts it from them.
    front = [sorted_by] if sorted_by is not None and sorted_by.kind in ("setting", "last") else []
    rest = [each for each in (*best, *progress, *differing, *last) if not any(each is other for other in front)]
    names = [each.title for each in front if each.kind == "last"] + [name for _, name in goals] + metric_names(runs)
    return Comparison(runs, [status, *front, *rest], shared, next(iter(names), None), sorted_by, highest_first)


def _goals_of(runs: Sequence[Overview]) -> list[Goal]:
    """What the runs were given as `--best`."""
    options = (option.partition(":") for run in runs if (option := run["options"].get("best")))
    metrics = metric_names(runs)
    return list(dict.fromkeys((direction, name.strip()) for direction, _, name in options if name.strip() in metrics))


def _goal_in(sort: str, goals: list[Goal], metrics: list[str]) -> Goal | None:
    direction, colon, name = (each.strip() for each in sort.partition(":"))
    if colon and direction in ("min", "max") and sort not in metrics:
        if name not in metrics:
            raise StepkitError(
                f"--sort names {shown(name)}, which no run has logged.{suggestion(name, metrics)} "
                f"The metrics are: {listing(metrics)}."
            )
        return direction, name
    watching = [goal for goal in goals if goal[1] == sort]
    if len(watching) > 1:
        raise StepkitError(
            f"Some of the runs have --best min:{sort}, and some max:{sort}. Give --sort one of those two."
        )
    return next(iter(watching), None)


def _titled(title: str, comparison: Comparison) -> Column:
    columns = [*comparison.columns, *comparison.shared]
    if (column := next((each for each in columns if each.title == title), None)) is None:
        raise StepkitError(
            f"--sort is {shown(title)}, which is no metric and no setting of these runs."
            f"{suggestion(title, (each.title for each in columns))} Give NAME, min:METRIC or max:METRIC. "
            f"The metrics are: {listing(metric_names(comparison.runs))}."
        )
    return column
