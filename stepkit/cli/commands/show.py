"""`stepkit show RUN...`: prints the state of a run or a row for each of several, or writes a page of them."""

import json
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from rich.console import Console
from rich.filesize import decimal
from tyro.conf import Positional, arg

from stepkit.base.errors import StepkitError, readable, some_of
from stepkit.base.typed.limits import check_path, check_path_length
from stepkit.cli import exits
from stepkit.cli.parsing import Switch, parse_all
from stepkit.report import text
from stepkit.report.comparing.comparison import Comparison, compare
from stepkit.report.comparing.finding import Found, find_runs
from stepkit.report.comparing.terminal import one_run, several_runs
from stepkit.report.overview import what_differs
from stepkit.store.places.place import place_of

_MOST_NAMED = 5


@dataclass(frozen=True)
class Flags:
    """Show a run, or compare several."""

    # the folders or URLs of runs or sweeps
    runs: Annotated[Positional[list[str]], arg(metavar="RUN [RUN ...]", help_behavior_hint="")]
    # rank the runs by their best epoch (min:val_loss, max:val_accuracy), or by any metric or setting
    sort: Annotated[str | None, arg(metavar="[min:|max:]NAME")] = None
    # turn the order around
    reverse: Switch = False
    # write one page with the curves, the settings and the samples
    html: Annotated[str | None, arg(metavar="FILE")] = None
    # print JSON, with the whole history
    json: Switch = False


def main(arguments: Sequence[str]) -> int:
    asked = parse_all(Flags, arguments, prog="stepkit show", abbreviated=True)
    if not asked.runs:
        raise StepkitError("Name the folder of a run, or several: stepkit show RUN...")
    for each in asked.runs:
        check_path_length("RUN", each)
    found = find_runs(list(map(place_of, asked.runs)), opens_a_lone_folder=False)
    if found.runs:
        comparison = compare(found.runs, asked.sort, reverse=asked.reverse)
        if asked.html is not None:
            print(_write_page(comparison, found, asked.html), file=sys.stderr if asked.json else sys.stdout)
        if asked.json:
            print(json.dumps({"runs": comparison.runs, "differences": what_differs(comparison.runs)}, indent=2))
        elif asked.html is None:
            _print_tables(comparison)
    if found.others:
        print(readable(f"Left out what is no run: {some_of(found.others, _MOST_NAMED)}"), file=sys.stderr)
    for error in found.errors:
        print(f"Error: {error}", file=sys.stderr)
    return exits.BAD_INPUT if found.errors else exits.DONE


def _print_tables(comparison: Comparison) -> None:
    """A pipe has no width, so there each run is one line."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    runs, console = comparison.runs, Console()
    for index, block in enumerate(one_run(runs[0], width) if len(runs) == 1 else several_runs(comparison, width)):
        if index:
            console.line()
        console.print(block, soft_wrap=True)


def _write_page(comparison: Comparison, found: Found, typed: str) -> str:
    from stepkit.report.comparing import page  # Late, since only this needs Pillow.

    check_path("--html", typed)
    page.require_replaceable(target := place_of(typed))
    page.write_page(target, content := page.page_of(comparison, found.places))
    return readable(f"Wrote {target} ({text.counted(len(comparison.runs), 'run')}, {decimal(len(content))})")
