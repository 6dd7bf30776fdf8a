"""Where a run stands. A checkpoint holds this beside the variables."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from stepkit.base.options import Options
from stepkit.data.stream import Position


@dataclass
class Progress:
    iteration: int = 0
    epochs: int = 0  # Finished.
    epoch_steps: int = 0  # Done of the next epoch.
    epoch_is_trained: bool = False  # All its steps are done, but it has not been evaluated.
    total_steps: int | None = None
    stop_reason: str | None = None
    best_iteration: int | None = None
    restored_by: str | None = None  # The last command that restored selectively.
    configured_rates: dict[str, float] = field(default_factory=dict)  # As the step's constructor set them.
    # What the step was built from, since a run may continue with changes.
    seed: int = 0
    config: Any = None
    precision: str = "float32"
    recipe_sha256: str | None = None
    rebuilt_in: list[int] = field(default_factory=list)
    trainable: dict[str, bool] = field(default_factory=dict)  # The flags that hooks have changed.
    # The state of the plans.
    plan: str = "graph"
    position: Position = field(default_factory=Position)
    sums: list[Any] = field(default_factory=list)
    specs: dict[str, list[Any]] = field(default_factory=dict)

    def is_over(self, options: Options) -> bool:
        if self.stop_reason is not None or (options.epochs is not None and self.epochs >= options.epochs):
            return True
        return options.steps is not None and self.iteration >= options.steps and not self.epoch_is_trained

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "position": dataclasses.asdict(self.position)}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Progress":
        return cls(**{**saved, "position": Position(**saved["position"])})


def planned_steps(options: Options, epoch_length: int | None) -> int | None:
    totals = [] if options.steps is None else [options.steps]
    if options.epochs is not None and epoch_length is not None:
        totals.append(options.epochs * epoch_length)
    return min(totals, default=None)
