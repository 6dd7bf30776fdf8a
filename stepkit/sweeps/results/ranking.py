"""Ranks the trials, and their settings by the mean over the seeds. The result is the sweep's JSON."""

import json
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from stepkit.sweeps.goal import Goal
from stepkit.sweeps.space.trial import labels_of
from stepkit.sweeps.trial_run import TrialRun

Record = dict[str, Any]


def ranking(
    runs: Sequence[TrialRun], goal: Goal, seeds: Collection[str], command_for: Callable[[TrialRun], str]
) -> Record:
    """`seeds` has the keys of the axes that are averaged over."""
    labels = labels_of(runs[0].trial.values if runs else ())
    ordered = sorted(runs, key=lambda run: _place(goal.score(run) is None, goal.value(run), goal))
    trials = {run.name: _trial(run, rank, labels, goal) for rank, run in enumerate(ordered, 1)}
    by_setting: dict[str, list[TrialRun]] = {}
    for run in ordered:
        setting = {labels[key]: value for key, value in run.trial.values.items() if key not in seeds}
        by_setting.setdefault(json.dumps(setting), []).append(run)
    groups = [_group(json.loads(setting), its_runs, goal) for setting, its_runs in by_setting.items()]
    # A setting that fails on some seed is not the best for having been lucky on another.
    groups.sort(key=lambda each: _place(each["count"] < len(each["trials"]), each["mean"], goal))
    groups = [{"rank": rank if each["count"] else None, **each} for rank, each in enumerate(groups, 1)]
    best = next((run for run in runs if groups[0]["count"] and run.name == groups[0]["trials"][0]), None)
    return {
        "metric": goal.metric,
        "direction": goal.direction,
        "trials": list(trials.values()),
        "groups": groups,
        "best": best and trials[best.name],
        "command": best and command_for(best),
    }


def _place(is_incomplete: bool, value: float | None, goal: Goal) -> tuple[bool, bool, float]:
    return is_incomplete, value is None, goal.sign * (value or 0)


def _trial(run: TrialRun, rank: int, labels: Mapping[str, str], goal: Goal) -> Record:
    row = goal.best_row(run)
    return {
        "rank": None if goal.score(run) is None else rank,
        "name": run.name,
        "values": {labels[key]: value for key, value in run.trial.values.items()},
        "status": run.status,
        "cause": run.cause,
        "value": row and row[goal.metric],
        "epoch": row and row["epoch"],
        "epochs": len(run.rows),
        "run": str(run.path) if run.metadata else None,
        "output": str(run.output) if run.output.is_file() else None,
    }


def _group(values: Record, runs: Sequence[TrialRun], goal: Goal) -> Record:
    scores = [score for run in runs if (score := goal.score(run)) is not None]
    return {
        "values": values,
        "mean": statistics.mean(scores) if scores else None,
        "std": statistics.stdev(scores) if len(scores) > 1 else None,
        "min": min(scores, default=None),
        "max": max(scores, default=None),
        "count": len(scores),
        "trials": [run.name for run in runs],
    }
