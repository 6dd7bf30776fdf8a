"""A benchmark as people read it."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stepkit.report import text

_INPUT_BOUND = 1.25  # What one cached batch must gain for the input to be named.
_SETTINGS = {
    "plan": "plan",
    "devices": "devices",
    "precision": "precision",
    "threads": "threads",
    "batch_size": "batch",
}
_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "steps_per_second": ("steps/s", lambda value: text.rate(value).removesuffix(" steps/s")),
    "spread": ("±", "{:.0%}".format),
    "examples_per_second": ("examples/s", lambda value: text.rate(value).removesuffix(" steps/s")),
    "cached_gain": ("cached", "{:.2f}x".format),
    "scaling_efficiency": ("scaling", "{:.0%}".format),
    "compile_seconds": ("compile", text.duration),
    "warmup_seconds": ("warm-up", text.duration),
    "peak_host_bytes": ("host MB", lambda value: f"{value / 1e6:,.0f}"),
    "peak_gpu_bytes": ("GPU MB", lambda value: f"{value / 1e6:,.0f}"),
}


@contextmanager
def telling() -> Iterator[Callable[[str], None]]:
    """Shows what goes on, on a terminal only. It does not spin, which would take time from what is measured."""
    with Console(stderr=True).status("starting", refresh_per_second=0.2) as status:
        yield lambda doing: status.update(doing, spinner="dots")


def print_table(report: dict[str, Any]) -> None:
    console, results, machine = Console(highlight=False, soft_wrap=True), report["results"], report["hardware"]
    console.print(Text(", ".join([machine["cpu"], text.counted(machine["cores"], "core"), *machine["gpus"]]), "dim"))
    sound = [each for each in results if each["error"] is None]
    varied = [name for name in _SETTINGS if name == "plan" or len({each[name] for each in results} - {None}) > 1]
    table = _table(results, varied, report["fastest"])
    # Cut to the terminal's width, a figure would lose digits.
    needed = console.measure(table, options=console.options.update_width(999)).maximum
    Console(width=max(console.width, needed)).print(table)
    for result in results:
        if result["error"] is not None:
            label = ", ".join(str(result[name]) for name in varied)
            console.print(Text.assemble((f"{label} failed: ", "red"), text.printable(_first_lines(result["error"]))))
    if any(each["heat"] > 1 for each in sound):
        console.print("Not all settings fit in memory at once, so some were measured after the others.")
    if report["fastest"] is not None:
        _print_advice(console, report, results[report["fastest"]])


def _table(results: list[dict[str, Any]], varied: list[str], fastest: int | None) -> Table:
    shown = [name for name in _FIGURES if any(each.get(name) is not None for each in results)] or ["steps_per_second"]
    table = Table(*map(_SETTINGS.__getitem__, varied), box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in shown:
        table.add_column(_FIGURES[name][0], justify="right")
    for index, result in enumerate(results):
        figures = ["" if result.get(name) is None else _FIGURES[name][1](result[name]) for name in shown]
        cells = [*(str(result[name]) for name in varied), *(["failed"] if result["error"] else figures)]
        table.add_row(*map(Text, cells), style="bold green" if index == fastest else None)
    return table


def _print_advice(console: Console, report: dict[str, Any], fastest: dict[str, Any]) -> None:
    gain = fastest["cached_gain"]
    verdict = "the input is the bottleneck" if gain >= _INPUT_BOUND else "the input keeps up"
    console.print(f"On one cached batch the fastest setting runs {gain:.2f} times as fast: {verdict}.")
    if report["profile"]:
        console.print(Text(f"Open the trace with: xprof --logdir {shlex.quote(report['profile'])}"))
    command = f"stepkit train {shlex.quote(report['recipe'])} {report['flags']}"
    console.print(Text.assemble("Fastest: ", (command, "bold")))


def _first_lines(message: str) -> str:
    words = " ".join(message.split())
    return words if len(words) <= 400 else f"{words[:150]} ... {words[-245:]}"
