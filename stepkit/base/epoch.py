"""What hooks and loggers are given, and what a hook may return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Values = dict[str, float]
Row = dict[str, Any]  # "epoch", "iteration", then the metrics.
ROW_KEYS = ("epoch", "iteration")


@dataclass(frozen=True)
class Epoch:
    """What a hook is told of the epoch that has just been trained and evaluated.

    A hook is called as `hook(step, epoch)`, before the epoch is saved. It may return a dict of more metrics, or `Stop`.

    Attributes:
        number: The epoch's number, from 1.
        iteration: The steps completed in the whole run.
        metrics: The epoch's values by name, such as `loss` and `val_loss`, with what earlier hooks added.
        history: One dict for each epoch, this one last: "epoch", "iteration", then the metrics. It survives a
            resume, which a hook's own Python state does not.
        run_dir: The run's folder, or None if it has none. For a URL it is a local copy, whose files are uploaded.

    Example:
        >>> def best_so_far(step, epoch: stepkit.Epoch):
        ...     return {"best_loss": min(row["loss"] for row in epoch.history)}
        >>> run = stepkit.train(stepkit.Recipe(Line, data, hooks=[best_so_far]))
        >>> "best_loss" in run.history[-1]
        True
    """

    number: int
    iteration: int
    metrics: Mapping[str, float]
    history: Sequence[Mapping[str, Any]]
    run_dir: Path | None


@dataclass(frozen=True)
class Stop:
    """Returned by a hook to end the run for good, once this epoch is saved. Its status is then `stopped`.

    Attributes:
        reason: Why, in words. The run shows it as it ends.

    Example:
        >>> def stop_when_good(step, epoch):
        ...     return stepkit.Stop("good enough") if epoch.metrics["loss"] < 0.01 else None
        >>> stepkit.train(stepkit.Recipe(Line, data, hooks=[stop_when_good]), epochs=100).status
        'stopped'
    """

    reason: str = "a hook asked to stop"


Hook = Callable[[Any, Epoch], Mapping[str, Any] | Stop | None]
Logger = Callable[[Values, int], object]
