"""`stepkit show RUN...`: prints the state of a run, or what differs between several."""

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from tyro.conf import Positional, arg

from stepkit.base.errors import StepkitError
from stepkit.base.typed.limits import check_path_length
from stepkit.cli import exits
from stepkit.cli.parsing import Switch, parse_all
from stepkit.report import text
from stepkit.report.overview import Overview, flattened, overview_of, what_differs
from stepkit.store.places.place import place_of

_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 30


@dataclass(frozen=True)
class Flags:
    """Show a run, or compare several."""

    # the folders or URLs of runs
    runs: Annotated[Positional[list[str]], arg(metavar="RUN [RUN ...]", help_behavior_hint="")]
    # print JSON, with the whole history
    json: Switch = False


def main(arguments: Sequence[str]) -> int:
    asked = parse_all(Flags, arguments, prog="stepkit show", abbreviated=True)
    if not asked.runs:
        raise StepkitError("Name the folder of a run, or several: stepkit show RUN...")
    for each in asked.runs:
        check_path_length("RUN", each)
    overviews = [overview_of(place_of(each)) for each in asked.runs]
    if asked.json:
        print(json.dumps({"runs": overviews, "differences": what_differs(overviews)}, indent=2))
        return exits.DONE
    console = Console(highlight=False, width=None if Console().is_terminal else 200)
    for table in _one(overviews[0]) if len(overviews) == 1 else _several(overviews):
        console.print(table, end="\n\n")
    return exits.DONE


def _one(run: Overview) -> Iterable[Table]:
    config = "  ".join(f"{name}={value}" for name, value in flattened(run["config"]).items())
    details = [
        ["status", _status(run)],
        ["ran on", f"{run['devices']}, plan {run['plan']}, {run['precision'] or 'float32'}"],
        ["config", config or "none"],
        ["checkpoints", "  ".join(f"{each:,}" for each in run["checkpoints"]) or "none"],
        ["best", _best(run)],
        *([["measured", _measured(run)]] if run["captions"] else []),
    ]
    yield _table(["run", run["run"]], details)
    if run["metrics"]:
        rows = [[name, *map(_number, each.values()), _curve(run, name)] for name, each in run["metrics"].items()]
        yield _table(["metric", "last", "min", "max", "by epoch"], rows)


def _several(runs: list[Overview]) -> Iterable[Table]:
    rows = [["status", *map(_status, runs)], *([name, *map(str, each)] for name, each in what_differs(runs).items())]
    rows += [["best", *map(_best, runs)]] if any(run["best"] for run in runs) else []
    rows += [["measured", *map(_measured, runs)]] if any(run["captions"] for run in runs) else []
    for name in dict.fromkeys(name for run in runs for name in run["metrics"]):
        cells = (
            f"{_number(run['metrics'][name]['last'])} {_curve(run, name, 12)}" if name in run["metrics"] else ""
            for run in runs
        )
        rows.append([name, *cells])
    yield _table(["", *(run["run"] for run in runs)], rows)


def _table(header: list[str], rows: list[list[str]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(Text(text.printable(title)), style="" if index else "dim", overflow="fold")
    for row in rows:
        table.add_row(*(Text(text.printable(cell)) for cell in row))
    return table


def _status(run: Overview) -> str:
    step = max([*run["checkpoints"], *(row["iteration"] for row in run["history"][-1:])], default=0)
    return f"{run['status']}, {text.counted(run['epochs'], 'epoch')}, step {step:,}"


def _best(run: Overview) -> str:
    if (best := run["best"]) is None:
        return "none"
    caption = f" ({run['captions'][best['metric']]})" if best["metric"] in run["captions"] else ""
    return f"{best['metric']} {text.number(best['value'])} in epoch {best['epoch']}{caption}"


def _measured(run: Overview) -> str:
    return ", ".join(f"{name} {caption}" for name, caption in run["captions"].items())


def _number(value: float | None) -> str:
    return "nan" if value is None else text.number(value)


def _curve(run: Overview, name: str, width: int = _CURVE_WIDTH) -> str:
    """Each bar is the mean of some epochs, and a gap stands for those with no finite value."""
    values: list[Any] = [row.get(name) for row in run["history"]]
    count = min(width, len(values))
    groups = (values[index * len(values) // count : (index + 1) * len(values) // count] for index in range(count))
    means = [statistics.mean(held) if (held := [x for x in each if x is not None]) else None for each in groups]
    least, most = (pick((each for each in means if each is not None), default=0) for pick in (min, max))
    return "".join(" " if each is None else _BARS[round(7 * ((each - least) / (most - least or 1)))] for each in means)
