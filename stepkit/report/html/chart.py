"""Lines on shared axes, as SVG."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from stepkit.report import text
from stepkit.report.html.markup import BLUE, GREEN, ORANGE, PURPLE, RED, escaped

COLOURS = (BLUE, ORANGE, GREEN, PURPLE)
WIDTH, _HEIGHT = 290, 140
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, WIDTH - 6, 8, _HEIGHT - 20
_COLUMNS = 120  # A longer line keeps the ends and the extremes of each of this many stretches.
_MOST_DOTS = 20
_LOG_RATIO = 1000

Scale = Callable[[np.ndarray], np.ndarray]


def chart(lines: Mapping[str, ArrayLike]) -> str:
    """Each line is one or more (step, value), in order. A value that is not finite gets a red mark, not a point."""
    arrays = [np.asarray(each, np.float64) for each in lines.values()]
    steps, values = np.concatenate(arrays).T
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    is_log = low > 0 and high / low > _LOG_RATIO
    across = _scale(steps.min(), steps.max(), _LEFT, _RIGHT)
    up = _scale(low, high, _BOTTOM, _TOP, np.log if is_log else lambda each: each / 2)  # Halves never overflow.
    drawn = (
        _line(across(each[:, 0]), up(each[:, 1]), colour) for each, colour in zip(arrays, itertools.cycle(COLOURS))
    )
    axes = _axes(steps.min(), steps.max(), sorted({low, high}) if finite.size else [], is_log=is_log)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{_HEIGHT}" role="img" '
        f'aria-label="{escaped(", ".join(lines)[:200])}" style="display:block">'
        f"{axes}{''.join(drawn)}</svg>"
    )


def _scale(low: float, high: float, start: int, end: int, warp: Scale = np.asarray) -> Scale:
    def place(values: np.ndarray) -> np.ndarray:
        first, last = warp(np.array([low, high]))
        with np.errstate(invalid="ignore"):
            share = (warp(values) - first) / (last - first) if last > first else values * 0 + 0.5
        return start + share * (end - start)

    return place


def _axes(first: float, last: float, ends: Sequence[float], *, is_log: bool) -> str:
    middle, under, beside = (_TOP + _BOTTOM) // 2 + 4, _HEIGHT - 4, _LEFT - 6
    if last > first:
        labels = [(_LEFT, under, "start", f"step {first:,.0f}"), (_RIGHT, under, "end", f"{last:,.0f}")]
    else:
        labels = [((_LEFT + _RIGHT) // 2, under, "middle", f"step {first:,.0f}")]
    if len(ends) == 2:
        labels += [(beside, _BOTTOM + 2, "end", _tick(ends[0])), (beside, _TOP + 4, "end", _tick(ends[1]))]
        labels += [(beside, middle, "end", "log")] * is_log
    elif ends:
        labels += [(beside, middle, "end", _tick(ends[0]))]
    texts = "".join(f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>' for x, y, anchor, words in labels)
    return (
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="currentColor" opacity=".3"/>'
        f'<g fill="currentColor" opacity=".7" font-size="10">{texts}</g>'
    )


def _tick(value: float) -> str:
    return words if len(words := text.number(value)) <= 9 else f"{value:.1e}"


def _line(x: np.ndarray, y: np.ndarray, colour: str) -> str:
    is_finite = np.isfinite(y)
    path, marks, is_broken = [], set(), True
    for index in _thinned(y):
        if not is_finite[index]:
            marks.add(f"M{x[index]:.0f} {_BOTTOM - 4}v8")
        else:  # A stroke of no length shows as a dot, so a point between two gaps is seen too.
            path.append(f"M{x[index]:.1f} {y[index]:.1f}h0" if is_broken else f"L{x[index]:.1f} {y[index]:.1f}")
        is_broken = not is_finite[index]
    dots = [f"M{x[each]:.1f} {y[each]:.1f}h0" for each in np.flatnonzero(is_finite)] if len(y) <= _MOST_DOTS else []
    return _stroke(path, colour, 1.5) + _stroke(dots, colour, 5) + _stroke(sorted(marks), RED, 2)


def _stroke(moves: list[str], colour: str, width: float) -> str:
    style = f'fill="none" stroke="{colour}" stroke-width="{width}" stroke-linecap="round" stroke-linejoin="round"'
    return f'<path d="{"".join(moves)}" {style}/>' if moves else ""


def _thinned(y: np.ndarray) -> list[int]:
    """The indices to draw. No spike is lost, and no stretch with a value that is not finite."""
    is_finite, length = np.isfinite(y), math.ceil(len(y) / _COLUMNS)
    lows, highs = np.where(is_finite, y, np.inf), np.where(is_finite, y, -np.inf)
    kept = {0, len(y) - 1}
    for start in range(0, len(y), length):
        part = slice(start, start + length)
        kept |= {start + int(each) for each in (lows[part].argmin(), highs[part].argmax(), is_finite[part].argmin())}
    return sorted(kept)
