"""Calls the hooks, and reads their answers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from stepkit.base.epoch import ROW_KEYS, Epoch, Hook, Row, Stop
from stepkit.base.errors import StepkitError, kind_of
from stepkit.base.log import logger
from stepkit.step.logs.metrics import flattened


def call_hooks(hooks: Sequence[Hook], step: Any, row: Row, history: list[Row], run_dir: Path | None) -> Stop | None:
    """Adds the metrics that they return to `row`."""
    stop = None
    for hook in hooks:
        answer: Any = hook(step, Epoch(row["epoch"], row["iteration"], metrics_of(row), [*history, dict(row)], run_dir))
        name = getattr(hook, "__name__", type(hook).__name__)
        if isinstance(answer, Stop):
            stop = stop or answer
        elif isinstance(answer, Mapping):
            if taken := answer.keys() & ROW_KEYS:
                raise StepkitError(f"The hook {name} returned '{min(taken)}', which the history uses. Rename it.")
            for key, value in answer.items():
                row.update(flattened(str(key), value))
        elif answer is not None and not tf.is_tensor(answer):  # A lambda that assigns a variable returns it.
            logger.warning(
                f"The hook {name} returned {kind_of(answer)}, which is ignored. "
                "Return None, a dict of metrics, or stepkit.Stop('why')."
            )
    return stop


def metrics_of(row: Row) -> dict[str, float]:
    return {name: value for name, value in row.items() if name not in ROW_KEYS}
