"""The seed that `predict` and `sample` take. It needs no TensorFlow, so a command can check it at once."""

from typing import Any

from stepkit.base.errors import StepkitError, shown
from stepkit.base.typed.limits import MAX_COUNT
from stepkit.base.typed.spans import is_count


def check_seed(seed: Any) -> None:
    if seed is not None and not (is_count(seed, 0) and seed <= MAX_COUNT):
        raise StepkitError(f"seed is {shown(seed)}. Give a whole number from 0 to {MAX_COUNT:,}.")
