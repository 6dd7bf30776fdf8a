"""What `show` prints: one run in full, or a row for each of several."""

from typing import Any

from rich.text import Text

from stepkit.report import text
from stepkit.report.comparing.columns import figure, last_step, short_names, tally
from stepkit.report.comparing.comparison import Comparison
from stepkit.report.comparing.layout import Strip, labelled, paragraph, table, width_of
from stepkit.report.overview import Overview, flattened

_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH, _SHORT_CURVE_WIDTH = 30, 12


def one_run(run: Overview, width: int) -> list[Text]:
    config = "  ".join(f"{name}={value}" for name, value in flattened(run["config"]).items())
    measured = ", ".join(f"{name} {caption}" for name, caption in run["captions"].items())
    details = {
        "run": run["run"],
        "status": f"{run['status']}, {text.counted(run['epochs'], 'epoch')}, step {last_step(run):,}",
        "ran on": f"{run['devices']}, plan {run['plan']}, {run['precision'] or 'float32'}",
        "config": config or "none",
        "checkpoints": "  ".join(f"{each:,}" for each in run["checkpoints"]) or "none",
        "best": _best(run),
        **({"measured": measured} if measured else {}),
    }
    summary = labelled(Strip(list(details)), Strip(list(details.values())), width)
    if not (metrics := run["metrics"]):
        return [summary]
    figures = [
        Strip([which, *(figure(each[which]) for each in metrics.values())], True) for which in ("last", "min", "max")
    ]
    curves = Strip(["by epoch", *(_curve(run, name, _CURVE_WIDTH) for name in metrics)])
    return [summary, *table(Strip(["metric", *metrics]), [*figures, curves], width)]


def several_runs(comparison: Comparison, width: int) -> list[Text]:
    runs, leading = comparison.runs, comparison.leading
    strips = [Strip([each.title, *each.cells], each.is_numeric) for each in comparison.columns]
    names = Strip(["run", *(run["run"] for run in runs)])
    folder, short = short_names(runs)
    is_shortened = bool(folder) and width_of([names, *strips]) > width
    summary = [
        f"{tally(runs)}.",
        *[f"All are in {folder}."] * is_shortened,
        *comparison.order(),
        *comparison.captions(),
    ]
    names = Strip(["run", *short]) if is_shortened else names
    blocks = table(names, strips, width)
    if leading is not None:
        curves = Strip([f"{leading} by epoch", *(_curve(run, leading, _SHORT_CURVE_WIDTH) for run in runs)])
        blocks = min(table(names, [*strips, curves], width), blocks, key=len)  # They are not worth one more table.
    return [*blocks, paragraph(" ".join(summary), width)]


def _best(run: Overview) -> str:
    if (best := run["best"]) is None:
        return "none"
    caption = f" ({run['captions'][best['metric']]})" if best["metric"] in run["captions"] else ""
    return f"{best['metric']} {text.number(best['value'])} in epoch {best['epoch']}{caption}"


def _curve(run: Overview, name: str, width: int) -> str:
    """Each bar is the mean of some epochs, and a gap stands for those with no finite value."""
    values: list[Any] = [row.get(name) for row in run["history"]]
    count = min(width, len(values))
    groups = (values[index * len(values) // count : (index + 1) * len(values) // count] for index in range(count))
    finite = ([each / 2 for each in group if each is not None] for group in groups)  # Halves never overflow.
    means = [sum(each / len(group) for each in group) if group else None for group in finite]
    least, most = (pick((each for each in means if each is not None), default=0) for pick in (min, max))
    spread = most - least if most - least > 1e-12 * abs(most) else float("inf")  # Rounding draws no curve.
    return "".join(" " if each is None else _BARS[round(7 * ((each - least) / spread))] for each in means)
