"""What is asked of a draw. It is checked before a run is loaded."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from stepkit.base.errors import StepkitError, shown
from stepkit.base.typed.spans import is_count
from stepkit.inference.seeds import check_seed

DEFAULT_COUNT = 64
_MOST = 10**9


@dataclass(frozen=True)
class Request:
    count: int | None = None
    seed: int | None = None
    draw_with: str | None = None
    pixel_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.count is not None and not (is_count(self.count) and self.count <= _MOST):
            raise StepkitError(f"count is {shown(self.count)}. Give a whole number from 1 to {_MOST:,}.")
        check_seed(self.seed)
        if self.draw_with not in (None, "predict", "samples"):
            raise StepkitError(f"draw_with is {shown(self.draw_with)}. Give 'predict' or 'samples'.")
        if self.pixel_range is not None and not _is_range(self.pixel_range):
            raise StepkitError(
                f"pixel_range is {shown(self.pixel_range)}. Give the value of black and a larger one of white, "
                "such as -1 and 1."
            )


def _is_range(pair: Any) -> bool:
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2
    return is_pair and all(isinstance(each, numbers.Real) for each in pair) and -math.inf < pair[0] < pair[1] < math.inf
