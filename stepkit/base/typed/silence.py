"""The `silence` option: which warnings about the step are switched off."""

from collections.abc import Sequence
from typing import Any

from stepkit.base.errors import StepkitError, listing, shown, suggestion

TRAINING_MODE = "training-mode"
BROADCAST = "broadcast"
IDLE_OPTIMIZER = "idle-optimizer"
MADE_ANEW = "made-anew"
WARNINGS = (TRAINING_MODE, BROADCAST, IDLE_OPTIMIZER, MADE_ANEW)


def parse_silence(value: str | Sequence[str] | None) -> frozenset[str]:
    entries: Sequence[Any] = [] if value is None else value if isinstance(value, list | tuple) else [value]
    fix = f"Give all, or some of these with commas between: {listing(WARNINGS)}."
    if not all(isinstance(each, str) for each in entries):
        raise StepkitError(f"silence is {shown(value)}. {fix}")
    names = [name.strip().replace("_", "-") for each in entries for name in each.split(",")]
    for name in names:
        if name not in (*WARNINGS, "all"):
            raise StepkitError(f"There is no warning named {shown(name)}.{suggestion(name, WARNINGS)} {fix}")
    return frozenset(WARNINGS if "all" in names else names)
