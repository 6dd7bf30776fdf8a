"""The runs' metrics for the page, in few bytes."""

import math
from collections.abc import Sequence
from typing import Any

from stepkit.base.epoch import Row
from stepkit.report.comparing.columns import metric_names
from stepkit.report.comparing.comparison import Comparison

_MOST_POINTS = 1000
_STRETCHES = 200


def curves_of(comparison: Comparison) -> dict[str, Any]:
    """A chart for each metric, with a line or None for each run. Lines with the same epochs and steps share them."""
    axes: dict[tuple[tuple[int, int], ...], int] = {}

    def line(history: Sequence[Row], name: str) -> dict[str, Any] | None:
        if not (rows := _thinned([row for row in history if name in row], name)):
            return None
        axis = axes.setdefault(tuple((row["epoch"], row["iteration"]) for row in rows), len(axes))
        return {"axis": axis, "values": [None if row[name] is None else float(f"{row[name]:.6g}") for row in rows]}

    names = sorted(metric_names(comparison.runs), key=lambda name: name != comparison.leading)
    charts = [{"name": name, "lines": [line(run["history"], name) for run in comparison.runs]} for name in names]
    listed = [{"epoch": [epoch for epoch, _ in axis], "step": [step for _, step in axis]} for axis in axes]
    return {"charts": charts, "axes": listed}


def _thinned(rows: list[Row], name: str) -> list[Row]:
    """A long line keeps its ends, and of each stretch the extremes and a value that is not finite."""
    if len(rows) <= _MOST_POINTS:
        return rows
    length, kept = math.ceil(len(rows) / _STRETCHES), {0, len(rows) - 1}
    for start in range(0, len(rows), length):
        values = {index: row[name] for index, row in enumerate(rows[start : start + length], start)}
        finite = [(value, index) for index, value in values.items() if value is not None]
        kept.update(index for _, index in ([min(finite), max(finite)] if finite else []))
        kept.update([index for index, value in values.items() if value is None][:1])
    return [rows[index] for index in sorted(kept)]
