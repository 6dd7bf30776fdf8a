"""Sends a run to Weights & Biases."""

import io
import os
from collections.abc import Sequence

from PIL import Image

from stepkit.base.errors import printable
from stepkit.base.extras import import_extra
from stepkit.report.trackers.messages import Opening, Point
from stepkit.report.trackers.names import Renamer, as_picture_name

_STATUS = "stepkit_status"
_DEFAULT_PROJECT = "stepkit"
# These lead to a run that the user's own code may have open.
_OF_ANOTHER_RUN = ("SERVICE", "RUN_ID", "RESUME", "RESUME_FROM", "FORK_FROM", "SWEEP_ID", "SWEEP_PARAM_PATH", "LAUNCH")


class WandbClient:
    def __init__(self, opening: Opening) -> None:
        for name in _OF_ANOTHER_RUN:
            os.environ.pop(f"WANDB_{name}", None)
        self._wandb = wandb = import_extra("wandb", "wandb", "--log wandb")
        self._metric_names, self._picture_names = Renamer(_as_metric_name), Renamer(as_picture_name)
        try:
            chosen = wandb.setup().settings
            self._run = wandb.init(
                id=opening.id,
                resume="allow",
                name=chosen.run_name or opening.name,
                project=chosen.project or _DEFAULT_PROJECT,
                config=opening.settings,
                settings=wandb.Settings(console="off", disable_code=True),  # They would be this process's.
            )
            self._next_step = self._run.step
            self._run.summary[_STATUS] = "running"
        except Exception:
            wandb.teardown()  # Or the next try would find the id taken.
            raise
        self.address = self._run.url or ("disabled" if self._run.disabled else os.path.dirname(self._run.dir))  # noqa: PTH120

    def send(self, points: Sequence[Point]) -> None:
        """W&B's history takes no step twice, so one that is repeated reaches only the summary."""
        repeated = [point for point in points if point.iteration < self._next_step]
        if repeated:
            self._run.summary.update(self._metric_names(repeated[-1].values))
        for point in points:
            if point.iteration >= self._next_step:
                samples = self._picture_names(point.samples)
                pictures = {name: self._wandb.Image(Image.open(io.BytesIO(png))) for name, png in samples.items()}
                self._run.log(self._metric_names(point.values) | pictures, step=point.iteration, commit=True)
                self._next_step = point.iteration + 1

    def end(self, status: str) -> None:
        self._run.summary[_STATUS] = status
        if status in ("paused", "interrupted"):
            self._run.mark_preempting()
        self._run.finish(exit_code=0 if status in ("finished", "stopped") else 1)
        self._wandb.teardown()


def _as_metric_name(name: str) -> str:
    """W&B's own names, such as `_step`, begin with an underscore."""
    return printable(name).lstrip("_") or "unnamed"
