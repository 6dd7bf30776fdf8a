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
    """The epoch that has just been trained and evaluated."""

    number: int  # From 1.
    iteration: int  # Steps completed in the whole run.
    metrics: Mapping[str, float]  # With what earlier hooks added.
    history: Sequence[Mapping[str, Any]]  # One row an epoch, this one last.
    run_dir: Path | None


@dataclass(frozen=True)
class Stop:
    """Returned by a hook to end the run for good, once this epoch is saved."""

    reason: str = "a hook asked to stop"


Hook = Callable[[Any, Epoch], Mapping[str, Any] | Stop | None]
Logger = Callable[[Values, int], object]
