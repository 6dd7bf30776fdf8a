"""Input that only training can judge, such as a missing file. If it is wrong for all trials, few have to say so."""

from collections.abc import Sequence

from stepkit.sweeps.space.trial import spelled
from stepkit.sweeps.trial_run import TrialRun

_ENOUGH = 3  # Trials that are refused in the same words.


def shared_refusal(runs: Sequence[TrialRun], *, are_all: bool) -> str | None:
    """The error for which no swept value is to blame: it stays the same though each of them changes."""
    if not (refused := _refused_alike(runs)):
        return None
    keys = refused[0].trial.values
    has_each_changed = all(len({spelled(run.trial.values[key]) for run in refused}) > 1 for key in keys)
    return refused[0].cause if are_all or (len(refused) >= _ENOUGH and has_each_changed) else None


def most_telling(queue: Sequence[TrialRun], runs: Sequence[TrialRun]) -> TrialRun:
    """The first, or while all are refused, the least like those. Bad values tend to lie at one end of a list."""
    if not (tried := {each for run in _refused_alike(runs) for each in _values(run)}):
        return queue[0]
    return max(reversed(queue), key=lambda run: len(_values(run) - tried))


def _refused_alike(runs: Sequence[TrialRun]) -> list[TrialRun]:
    """Empty once a trial has trained an epoch, or has ended in another way."""
    if any(run.rows for run in runs):
        return []
    ended = [run for run in runs if run.status not in ("waiting", "running") and run.trial.refusal is None]
    return ended if all(run.had_bad_input and run.cause == ended[0].cause for run in ended) else []


def _values(run: TrialRun) -> set[tuple[str, str]]:
    return {(key, spelled(value)) for key, value in run.trial.values.items()}
