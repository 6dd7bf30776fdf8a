"""A benchmark as people read it."""

import shlex
from collections.abc import Callable, Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stepkit.report import text
from stepkit.report.html import markup
from stepkit.report.printed import Printed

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


class BenchReport(Printed):
    keywords: dict[str, Any] | None = None  # The fastest setting, for a recipe that no command can name.

    def print_to(self, console: Console) -> None:
        console.print(Text(self._machine(), "dim"), soft_wrap=True)
        headings, *rows = self._cells()
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for heading in headings:
            table.add_column(heading, justify="left" if heading in _SETTINGS.values() else "right")
        for index, cells in enumerate(rows):
            table.add_row(*map(Text, cells), style="bold green" if index == self["fastest"] else None)
        # Cut to the terminal's width, a figure would lose digits.
        console.width = max(console.width, console.measure(table, options=console.options.update_width(999)).maximum)
        console.print(table)
        for label, reason in self._failures():
            console.print(Text.assemble((label, "red"), reason), soft_wrap=True)
        for note in self._notes():
            console.print(Text(note), soft_wrap=True)
        if self["fastest"] is not None:
            console.print(Text.assemble("Fastest: ", (self._advice(), "bold")), soft_wrap=True)

    def _repr_html_(self) -> str:
        headings, *rows = self._cells()
        fastest = markup.span(self._advice(), markup.BOLD) if self["fastest"] is not None else ""
        return markup.page(
            markup.block(markup.span(self._machine(), markup.DIM)),
            markup.table(headings, rows, marked=self["fastest"]),
            *(
                markup.block(markup.span(label, f"color:{markup.RED}") + markup.escaped(reason))
                for label, reason in self._failures()
            ),
            *(markup.block(markup.escaped(each)) for each in self._notes()),
            markup.block(fastest and f"Fastest: {fastest}"),
        )

    def _machine(self) -> str:
        machine = self["hardware"]
        return ", ".join([machine["cpu"], text.counted(machine["cores"], "core"), *machine["gpus"]])

    def _varied(self) -> list[str]:
        results = self["results"]
        return [name for name in _SETTINGS if name == "plan" or len({each[name] for each in results} - {None}) > 1]

    def _cells(self) -> Iterator[list[str]]:
        """The headings, and then a row for each setting."""
        results, varied = self["results"], self._varied()
        shown = [name for name in _FIGURES if any(each.get(name) is not None for each in results)]
        shown = shown or ["steps_per_second"]
        yield [*(_SETTINGS[name] for name in varied), *(_FIGURES[name][0] for name in shown)]
        for result in results:
            figures = ["" if result.get(name) is None else _FIGURES[name][1](result[name]) for name in shown]
            yield [*(str(result[name]) for name in varied), *(["failed"] if result["error"] else figures)]

    def _failures(self) -> Iterator[tuple[str, str]]:
        for result in (each for each in self["results"] if each["error"] is not None):
            label = ", ".join(str(result[name]) for name in self._varied())
            yield f"{label} failed: ", text.printable(_first_lines(result["error"]))

    def _notes(self) -> Iterator[str]:
        if any(each["heat"] > 1 for each in self["results"] if each["error"] is None):
            yield "Not all settings fit in memory at once, so some were measured after the others."
        if self["fastest"] is not None:
            gain = self["results"][self["fastest"]]["cached_gain"]
            verdict = "the input is the bottleneck" if gain >= _INPUT_BOUND else "the input keeps up"
            yield f"On one cached batch the fastest setting runs {gain:.2f} times as fast: {verdict}."
        if self["profile"]:
            yield f"Open the trace with: xprof --logdir {shlex.quote(self['profile'])}"

    def _advice(self) -> str:
        if self.keywords is not None:
            return ", ".join(f"{name}={value!r}" for name, value in self.keywords.items())
        return f"stepkit train {shlex.quote(self['recipe'])} {self['flags']}"


def _first_lines(message: str) -> str:
    words = " ".join(message.split())
    return words if len(words) <= 400 else f"{words[:150]} ... {words[-245:]}"
