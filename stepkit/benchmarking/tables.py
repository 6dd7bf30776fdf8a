"""A benchmark's figures as cells of text, in tables that fit a width."""

from collections.abc import Callable
from typing import Any, NamedTuple

from stepkit.benchmarking.results import Result
from stepkit.report import text

SETTINGS = {"plan": "plan", "devices": "devices", "precision": "precision", "threads": "threads", "batch_size": "batch"}
GAP = 2  # Between columns.

Figures = dict[str, tuple[str, Callable[[Any], str]]]  # For a key of a result, its heading and its format.


class Column(NamedTuple):
    heading: str
    cells: list[str]

    @property
    def width(self) -> int:
        return max(map(len, [self.heading, *self.cells]))


class Table(NamedTuple):
    headings: list[str]
    rows: dict[int, list[str]]  # By the index of the result. One with no figure here is left out.


def with_prefix(count: float, unit: str = "") -> str:
    """Three digits, as in 1.23 G."""
    count = float(f"{count:.3g}")
    power = max((each for each in range(6) if count >= 1000**each), default=0)
    return f"{count / 1000**power:g} {' kMGTP'[power].strip()}{unit}".strip()


def _rate(value: float) -> str:
    return text.rate(value).removesuffix(" steps/s")


def _megabytes(value: int) -> str:
    return f"{value / 1e6:,.0f}"


_SPEED: Figures = {
    "steps_per_second": ("steps/s", _rate),
    "spread": ("±", "{:.0%}".format),
    "examples_per_second": ("examples/s", _rate),
    "cached_gain": ("cached", "{:.2f}x".format),
    "scaling_efficiency": ("scaling", "{:.0%}".format),
}
_COST: Figures = {
    "compile_seconds": ("compile", text.duration),
    "warmup_seconds": ("warm-up", text.duration),
    "peak_host_bytes": ("host MB", _megabytes),
    "peak_gpu_bytes": ("GPU MB", _megabytes),
}
_WORK: Figures = {
    "flops_per_step": ("FLOP/step", with_prefix),
    "flops_per_second": ("FLOP/s", with_prefix),
    "share_of_peak": ("of peak", lambda share: f"{share:.0%}" if share >= 0.1 else f"{share:.1%}"),
}
_TIME: Figures = {
    "input": ("input", "{}%".format),
    "compute": ("compute", "{}%".format),
    "all_reduce": ("all-reduce", "{}%".format),
    "optimizer": ("optimizer", "{}%".format),
}


def tables_of(results: list[Result], settings: list[str], width: int) -> list[Table]:
    """Each begins with the settings. Figures that do not fit go on in another, since a cut one would lose digits."""
    labels = [Column(SETTINGS[name], [_label(each[name]) for each in results]) for name in settings]
    flat = [each | _percentages(each.get("time_shares")) for each in results]
    speed, cost, work, time = (_columns(flat, each) for each in (_SPEED, _COST, _WORK, _TIME))
    speed = speed or [Column("steps/s", [""] * len(results))]
    for row, result in enumerate(results):
        speed[0].cells[row] = "failed" if result["error"] else speed[0].cells[row]
    room = width - _width(labels) - GAP
    groups = [speed + cost, work + time] if _width(speed + cost) <= room else [speed, cost + work, time]
    groups = groups if max(map(_width, groups)) <= room else [speed, cost, work, time]
    return [_table(labels, figures) for group in groups for figures in _cut_to(room, group)]


def _label(value: Any) -> str:
    return "" if value is None else str(value)


def _columns(results: list[Result], figures: Figures) -> list[Column]:
    columns = (
        Column(heading, ["" if each.get(name) is None else written(each[name]) for each in results])
        for name, (heading, written) in figures.items()
    )
    return [each for each in columns if any(each.cells)]


def _percentages(shares: dict[str, float] | None) -> dict[str, int]:
    """The largest takes up what rounding leaves, so that they add up to 100."""
    if shares is None:
        return {}
    rounded = {part: round(100 * share) for part, share in shares.items()}
    rounded[max(shares, key=shares.__getitem__)] += 100 - sum(rounded.values())
    return rounded


def _cut_to(width: int, columns: list[Column]) -> list[list[Column]]:
    pieces: list[list[Column]] = []
    for each in columns:
        if not pieces or _width([*pieces[-1], each]) > width:
            pieces.append([])
        pieces[-1].append(each)
    return pieces


def _width(columns: list[Column]) -> int:
    return sum(each.width + GAP for each in columns) - GAP


def _table(labels: list[Column], figures: list[Column]) -> Table:
    rows = enumerate(zip(*(each.cells for each in (*labels, *figures)), strict=True))
    headings = [each.heading for each in (*labels, *figures)]
    return Table(headings, {index: list(cells) for index, cells in rows if any(cells[len(labels) :])})
