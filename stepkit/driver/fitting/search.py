"""The order of the trials. Where memory is refused they begin with one piece, and where it kills with one row."""

import math
from collections.abc import Callable

BUDGET = 0.85  # Of the free memory. The rest is for loading ahead, saving, and what the allocator wastes.
_GREATEST_JUMP = 16  # In the size of a piece, since a step may need more than in proportion to it.

# From a number of pieces to the share of the free memory that a step took: inf if it ran out, and None if it failed
# for another reason, as a step may on pieces that are too small for it.
Trial = Callable[[int], float | None]


def by_running_out(rows: int, trial: Trial) -> int | None:
    """None if not even single rows fit."""
    too_few, enough = 0, 1
    while trial(enough) == math.inf:
        if enough >= rows:
            return None
        too_few, enough = enough, min(2 * enough, rows)
    while enough - too_few > 1:
        count = (too_few + enough) // 2
        too_few, enough = (count, enough) if trial(count) == math.inf else (too_few, count)
    return enough


def by_measuring(rows: int, trial: Trial) -> int | None:
    """It tries only what the trials before show to fit. None if not even the smallest pieces do."""
    enough = rows
    while enough > 1 and (share := trial(enough)) is None:
        enough = _count(rows, 2 * _size(rows, enough))
    if enough == 1 or share is None:
        return 1
    if share > BUDGET:
        return None
    too_large, measured = None, [(_size(rows, enough), share)]
    while too_large or _in_proportion(*measured[-1]) < rows:
        size = _safe_size(measured)
        count = _count(rows, min(size, (measured[-1][0] + too_large) // 2) if too_large else size)
        if count >= enough:
            return enough
        if (share := trial(count)) is None or share > BUDGET:
            too_large = _size(rows, count)
        else:
            enough, measured = count, [*measured, (_size(rows, count), share)]
    return 1


def _safe_size(measured: list[tuple[int, float]]) -> int:
    """What does not grow with the rows, such as gradients, would keep the pieces too small if it were scaled too."""
    (earlier_size, earlier_share), (size, share) = [(0, 0.0), *measured][-2:]
    for_a_row = (share - earlier_share) / max(1, size - earlier_size)
    along_the_line = size + (BUDGET - share) / for_a_row if for_a_row > 0 and earlier_size else math.inf
    return int(max(_in_proportion(size, share), min(along_the_line, 2 * size if earlier_size else size + 1)))


def _in_proportion(size: int, share: float) -> float:
    return size * (_GREATEST_JUMP if share * _GREATEST_JUMP <= BUDGET else BUDGET / share)


def _size(rows: int, count: int) -> int:
    """Of the longest piece."""
    return math.ceil(rows / count)


def _count(rows: int, size: int) -> int:
    return math.ceil(rows / size)
