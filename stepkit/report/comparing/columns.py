"""The columns of a table with a row for each run, which the terminal and the page share."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from stepkit.report import text
from stepkit.report.overview import Overview, flattened, settings_of

MISSING = "-"
NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"

Kind = Literal["state", "best", "setting", "last"]


@dataclass(frozen=True)
class Column:
    kind: Kind
    title: str
    values: list[Any]  # To sort by. None has no rank.
    cells: list[str]
    highest_first: bool = False

    @property
    def is_numeric(self) -> bool:
        return are_numbers(self.values)

    def ranks(self) -> list[int | None]:
        """From 0 for the lowest value. Equal values share a rank."""
        keys = [None if each is None else _sort_key(each) for each in self.values]
        ranks = {key: rank for rank, key in enumerate(sorted({key for key in keys if key is not None}))}
        return [None if key is None else ranks[key] for key in keys]


def state_columns(runs: Sequence[Overview]) -> list[Column]:
    statuses = [run["status"] for run in runs]
    return [
        Column("state", "status", statuses, statuses),
        _column("state", "epoch", [run["epochs"] for run in runs], "{:,}".format),
        _column("state", "step", [last_step(run) for run in runs], "{:,}".format),
    ]


def best_columns(runs: Sequence[Overview], direction: str, metric: str) -> list[Column]:
    """The value that `--best direction:metric` keeps, and its epoch."""
    best = _figures("best", f"{direction} {metric}", runs, metric, direction)
    epochs = [
        None if value is None else next(row["epoch"] for row in run["history"] if row.get(metric) == value)
        for run, value in zip(runs, best.values, strict=True)
    ]
    return [best, _column("best", "in epoch", epochs, "{:,}".format)]


def last_columns(runs: Sequence[Overview]) -> list[Column]:
    return [_figures("last", name, runs, name, "last") for name in metric_names(runs)]


def setting_columns(runs: Sequence[Overview]) -> tuple[list[Column], list[Column]]:
    """Those that differ, and those that do not. The extractor behind a metric counts as a setting."""
    settings, taken = list(map(_settings, runs)), {"run", "status", "epoch", "step", *metric_names(runs)}
    configured = {name for run in runs for name in flattened(run["config"])}
    differing, shared = list[Column](), list[Column]()
    for name in dict.fromkeys(name for each in settings for name in each):
        title = f"{'config' if name in configured else 'options'}.{name}" if name in taken else name
        cells = [str(each[name]) if name in each else MISSING for each in settings]
        # An option that an earlier release did not have is no difference.
        known = [each.get(name) for each in settings if name in each or name in configured]
        column = Column("setting", title, [each.get(name) for each in settings], cells)
        (differing if any(each != known[0] for each in known) else shared).append(column)
    return differing, shared


def metric_names(runs: Sequence[Overview]) -> list[str]:
    """As they were logged, but with the learning rates last."""
    names = dict.fromkeys(name for run in runs for name in run["metrics"])
    return sorted(names, key=lambda name: name.endswith("_lr"))


def last_step(run: Overview) -> int:
    return max([*run["checkpoints"], *(row["iteration"] for row in run["history"][-1:])], default=0)


def short_names(runs: Sequence[Overview]) -> tuple[str, list[str]]:
    """The folder that all lie in, with its slash, and their names from there."""
    names = [run["run"] for run in runs]
    levels = zip(*(name.split("/")[:-1] for name in names), strict=False)
    folder = "".join(f"{each[0]}/" for each in itertools.takewhile(lambda each: len(set(each)) == 1, levels))
    return folder, [name.removeprefix(folder) for name in names]


def tally(runs: Sequence[Overview]) -> str:
    counts = Counter(run["status"] for run in runs).most_common()
    return f"{text.counted(len(runs), 'run')}: {', '.join(f'{count:,} {status}' for status, count in counts)}"


def figure(value: float | None) -> str:
    return "nan" if value is None else text.number(value)


def are_numbers(values: Sequence[Any]) -> bool:
    return all(each is None or _is_number(each) for each in values)


def in_natural_order(name: str) -> tuple[str | float, ...]:
    """A key that puts trial-2 before trial-10."""
    return tuple(float(each) if index % 2 else each for index, each in enumerate(re.split(f"({NUMBER})", name)))


def _settings(run: Overview) -> dict[str, Any]:
    measured = {f"{name} measured": caption for name, caption in run["captions"].items()}
    return settings_of({**run, "precision": run["precision"] or "float32"}) | measured


def _figures(kind: Kind, title: str, runs: Sequence[Overview], metric: str, which: str) -> Column:
    found = [run["metrics"].get(metric) for run in runs]
    cells = [MISSING if each is None else figure(each[which]) for each in found]
    return Column(kind, title, [each and each[which] for each in found], cells, highest_first=which == "max")


def _column(kind: Kind, title: str, values: list[Any], written: Callable[[Any], str]) -> Column:
    return Column(kind, title, values, [MISSING if each is None else written(each) for each in values])


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _sort_key(value: Any) -> tuple[Any, ...]:
    return (0, value) if _is_number(value) else (1, in_natural_order(str(value)))
