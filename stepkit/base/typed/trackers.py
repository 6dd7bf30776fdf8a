"""The `log` option: which trackers a run is sent to."""

from collections.abc import Sequence
from typing import Any

from stepkit.base.errors import StepkitError, listing, shown, suggestion

# Each name is also that of the tracker's package, and of the extra that installs it.
TRACKERS = {"mlflow": "MLflow", "wandb": "W&B"}


def parse_log(value: str | Sequence[str] | None) -> list[str]:
    entries: Sequence[Any] = [] if value is None else value if isinstance(value, list | tuple) else [value]
    fix = f"Give none, or some of these with commas between: {listing(TRACKERS)}."
    if not all(isinstance(each, str) for each in entries):
        raise StepkitError(f"log is {shown(value)}. {fix}")
    chosen: set[str] = set()
    for name in (name.strip().lower() for each in entries for name in each.split(",")):
        if name == "tensorboard":
            raise StepkitError(f"log need not name tensorboard: every run with a folder writes its events. {fix}")
        if name not in (*TRACKERS, "none"):
            raise StepkitError(f"There is no tracker named {shown(name)}.{suggestion(name, TRACKERS)} {fix}")
        chosen = set() if name == "none" else chosen | {name}
    return sorted(chosen)
