"""What `train` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from stepkit.base.epoch import Row

Status = Literal["finished", "stopped", "paused", "interrupted"]


@dataclass(frozen=True)
class Run:
    """A run as `train` left it.

    Its status is `finished` (a total was reached), `stopped` (early and for good, by a hook or by patience),
    `paused` (by SIGTERM, SIGHUP, SIGUSR1 or `max_time`) or `interrupted` (by Ctrl-C). The last two can be continued.
    """

    step: Any
    dir: Path | None
    status: Status
    history: list[Row] = field(repr=False)  # One dict a finished epoch: "epoch", "iteration", then the metrics.
