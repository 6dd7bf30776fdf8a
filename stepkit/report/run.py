"""What `train` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from stepkit.base.epoch import Row

Status = Literal["finished", "stopped", "paused", "interrupted"]


@dataclass(frozen=True)
class Run:
    """A run as `train` left it.

    Attributes:
        step: The trained step, with its models and optimizers.
        dir: The run's folder, or None if it had no `run_dir`.
        status: `finished` (a total was reached), `stopped` (early and for good, by a hook or by patience), `paused`
            (by SIGTERM, SIGHUP, SIGUSR1 or `max_time`) or `interrupted` (by Ctrl-C). The last two can be continued.
        history: One dict for each finished epoch: "epoch", "iteration", then the metrics.

    Example:
        >>> run = stepkit.train(stepkit.Recipe(Line, data), epochs=2)
        >>> run.status, [row["epoch"] for row in run.history]
        ('finished', [1, 2])
    """

    step: Any
    dir: Path | None
    status: Status
    history: list[Row] = field(repr=False)
