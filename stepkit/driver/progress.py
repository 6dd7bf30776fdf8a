"""How far a run has come, and how the driver's records are kept in a checkpoint."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from stepkit.base.options import Options

Record = TypeVar("Record")


@dataclass
class Progress:
    """The counters of the outer loop."""

    iteration: int = 0
    epochs: int = 0  # Finished.
    epoch_steps: int = 0  # Done of the next epoch.
    epoch_is_trained: bool = False  # All its steps are done, but it has not been evaluated.
    stop_reason: str | None = None
    best_iteration: int | None = None

    def is_over(self, options: Options) -> bool:
        if self.stop_reason is not None or (options.epochs is not None and self.epochs >= options.epochs):
            return True
        return options.steps is not None and self.iteration >= options.steps and not self.epoch_is_trained


def as_saved(*records: Any) -> dict[str, Any]:
    """The fields of these dataclasses side by side, as a checkpoint's `progress` has them."""
    return {name: value for record in records for name, value in dataclasses.asdict(record).items()}


def from_saved(kind: type[Record], saved: Mapping[str, Any]) -> Record:
    """One of them again. A field that an older checkpoint lacks keeps its default."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: saved[name] for name in names & saved.keys()})


def planned_steps(options: Options, epoch_length: int | None) -> int | None:
    totals = [] if options.steps is None else [options.steps]
    if options.epochs is not None and epoch_length is not None:
        totals.append(options.epochs * epoch_length)
    return min(totals, default=None)
