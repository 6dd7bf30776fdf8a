"""A benchmark as people read it."""

import shlex
import sys
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from stepkit.benchmarking.results import Result
from stepkit.benchmarking.tables import SETTINGS, Table, tables_of, with_prefix
from stepkit.report import text
from stepkit.report.html import markup
from stepkit.report.printed import Printed

_INPUT_BOUND = 1.25  # What one cached batch must gain for the input to be named.


class BenchReport(Printed):
    keywords: dict[str, Any] | None = None  # The fastest setting, for a recipe that no command can name.

    def print_to(self, console: Console) -> None:
        console.print(Text(self._machine(), "dim"), soft_wrap=True)
        for table in map(self._drawn, tables_of(self._rows(), self._varied(), console.width)):
            # Not even one column of figures may fit beside the settings.
            console.width = max(
                console.width, console.measure(table, options=console.options.update_width(999)).maximum
            )
            console.print("", table)
        console.print()
        for label, reason in self._failures():
            console.print(Text.assemble((label, "red"), reason), soft_wrap=True)
        for note in self._notes():
            console.print(Text(note), soft_wrap=True)
        if self["fastest"] is not None:
            console.print(Text.assemble("Fastest: ", (self._advice(), "bold")), soft_wrap=True)

    def _repr_html_(self) -> str:
        fastest = markup.span(self._advice(), markup.BOLD) if self["fastest"] is not None else ""
        return markup.page(
            markup.block(markup.span(self._machine(), markup.DIM)),
            *map(self._as_html, tables_of(self._rows(), self._varied(), sys.maxsize)),
            *(
                markup.block(markup.span(label, f"color:{markup.RED}") + markup.escaped(reason))
                for label, reason in self._failures()
            ),
            *(markup.block(markup.escaped(each)) for each in self._notes()),
            markup.block(fastest and f"Fastest: {fastest}"),
        )

    def _drawn(self, table: Table) -> RichTable:
        drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
        for heading in table.headings:
            drawn.add_column(heading, justify="left" if heading in SETTINGS.values() else "right")
        for index, cells in table.rows.items():
            drawn.add_row(*map(Text, cells), style="bold green" if index == self["fastest"] else None)
        return drawn

    def _as_html(self, table: Table) -> str:
        marked = next((row for row, index in enumerate(table.rows) if index == self["fastest"]), None)
        return markup.table(table.headings, table.rows.values(), marked)

    def _machine(self) -> str:
        machine = self["hardware"]
        return ", ".join([machine["cpu"], text.counted(machine["cores"], "core"), *machine["gpus"]])

    def _rows(self) -> list[Result]:
        return [*self["results"], *self.get("model_fit", ())]

    def _varied(self) -> list[str]:
        results = self["results"]
        return [name for name in SETTINGS if name == "plan" or len({each[name] for each in results} - {None}) > 1]

    def _label(self, result: Result) -> str:
        return ", ".join(str(result[name]) for name in self._varied() if result[name] is not None)

    def _failures(self) -> Iterator[tuple[str, str]]:
        for result in (each for each in self._rows() if each["error"] is not None):
            yield f"{self._label(result)} failed: ", _first_lines(result["error"])

    def _notes(self) -> Iterator[str]:
        if any(each["heat"] > 1 for each in self._rows() if each["error"] is None):
            yield "Not all settings fit in memory at once, so some were measured after the others."
        yield from dict.fromkeys(self._notes_on_the_work())
        if self["fastest"] is not None:
            gain = self["results"][self["fastest"]]["cached_gain"]
            verdict = "the input is the bottleneck" if gain >= _INPUT_BOUND else "the input keeps up"
            yield f"On one cached batch the fastest setting runs {gain:.2f} times as fast: {verdict}."
        for fit in (each for each in self.get("model_fit", ()) if "gain" in each):
            best = self["results"][fit["against"]]
            threads = (
                "" if fit["threads"] == best["threads"] else f", which had {text.counted(fit['threads'], 'thread')}"
            )
            yield f"{self._label(best)} runs {fit['gain']:.2f} times as fast as Model.fit{threads}."
        if self["profile"]:
            yield f"Open the trace with: xprof --logdir {shlex.quote(self['profile'])}"

    def _notes_on_the_work(self) -> Iterator[str]:
        for peak in self.get("peaks", ()):
            if peak["flops_per_second"] is None:
                yield f"The peak of {peak['devices']} is not known: {_first_lines(peak['error'])}"
            else:
                rate = with_prefix(peak["flops_per_second"], "FLOP/s")
                yield f"The peak of {peak['devices']} is {rate}, on large {peak['dtype']} matrices."
        for result in self["results"]:
            if reason := result.get("why_no_flops"):
                yield f"The FLOPs are not known: {_first_lines(reason).rstrip('.')}."
            if result.get("flops_vary"):
                yield "The FLOPs vary from batch to batch. Those shown are the mean of the first few."
            if reason := result.get("why_no_time_shares"):
                yield f"The time could not be split: {_first_lines(reason).rstrip('.')}."

    def _advice(self) -> str:
        if self.keywords is not None:
            return ", ".join(f"{name}={value!r}" for name, value in self.keywords.items())
        return f"stepkit train {shlex.quote(self['recipe'])} {self['flags']}"


def _first_lines(message: str) -> str:
    words = " ".join(message.split())
    return text.printable(words if len(words) <= 400 else f"{words[:150]} ... {words[-245:]}")
