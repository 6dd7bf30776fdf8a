"""What `train` returns."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from stepkit.base.epoch import Row
from stepkit.base.errors import Diverged, StepkitError
from stepkit.base.urls import without_secrets
from stepkit.report.html import markup
from stepkit.report.html.curves import Curves
from stepkit.store.metadata import glance_at_metadata

Status = Literal["finished", "stopped", "paused", "interrupted"]


@dataclass(frozen=True)
class Run:
    """A run as `train` left it. In a notebook it displays as its summary and its curves.

    Attributes:
        step: The trained step, with its models and optimizers.
        dir: The run's folder or URL, or None if it had no `run_dir`.
        status: `finished` (a total was reached), `stopped` (early and for good, by a hook or by patience), `paused`
            (by SIGTERM, SIGHUP, SIGUSR1 or `max_time`) or `interrupted` (by Ctrl-C). The last two can be continued.
        history: One dict for each finished epoch: "epoch", "iteration", then the metrics.

    Example:
        >>> run = stepkit.train(stepkit.Recipe(Line, data), epochs=2)
        >>> run.status, [row["epoch"] for row in run.history]
        ('finished', [1, 2])
    """

    step: Any
    dir: Path | str | None
    status: Status
    history: list[Row] = field(repr=False)

    def _repr_html_(self) -> str:
        metadata = {}
        with suppress(StepkitError):
            metadata = glance_at_metadata(self.dir)
        facts: list[tuple[str, str]] = [("status", self.status)]
        facts += [("epochs", f"{row['epoch']:,}, to step {row['iteration']:,}") for row in self.history[-1:]]
        facts += [(name, str(metadata[name])) for name in ("devices", "plan", "precision") if name in metadata]
        facts += [("folder", "none" if self.dir is None else without_secrets(str(self.dir)))]
        title = markup.block(markup.span(type(self.step).__name__, markup.BOLD))
        return markup.page(title, markup.facts(facts), Curves(self.history).html())


def status_after(error: BaseException) -> str:
    """Of a run that this has ended."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return "diverged" if isinstance(error, Diverged) else "failed"
