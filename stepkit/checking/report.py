"""The findings as people read them."""

from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from stepkit.report import text
from stepkit.report.html import markup
from stepkit.report.printed import Printed

_STYLES = {"ok": "green", "warning": "yellow", "fault": "bold red", "skipped": "dim"}
_COLOURS = {"ok": markup.GREEN, "warning": markup.ORANGE, "fault": markup.RED, "skipped": "gray"}
_INDENT = 9


class CheckReport(Printed):
    def print_to(self, console: Console) -> None:
        for result in self["checks"]:
            label = f"{result['status']:<{_INDENT}}"
            console.print(Text.assemble((label, _STYLES[result["status"]]), result["title"]), soft_wrap=True)
            for message in _messages(result):
                if console.is_terminal:
                    console.print(Padding.indent(Text(message), _INDENT + 2))
                else:
                    console.print(Text(" " * (_INDENT + 2) + message), soft_wrap=True)
        console.print(Text(self._verdict()))

    def _repr_html_(self) -> str:
        lines = []
        for result in self["checks"]:
            style = f"display:inline-block;width:70px;color:{_COLOURS[result['status']]};{markup.BOLD}"
            lines += [markup.block(markup.span(result["status"], style) + markup.escaped(result["title"]))]
            lines += [markup.block(markup.escaped(each), "margin-left:86px") for each in _messages(result)]
        return markup.page(*lines, markup.block(markup.span(self._verdict(), markup.BOLD)))

    def _verdict(self) -> str:
        severities = [finding["severity"] for result in self["checks"] for finding in result["findings"]]
        counts = [text.counted(severities.count(each), each) for each in ("fault", "warning") if each in severities]
        return f"Found {' and '.join(counts)}." if counts else "Found nothing wrong."


def _messages(result: dict[str, Any]) -> Iterator[str]:
    if "reason" in result:
        yield result["reason"]
    for finding in result["findings"]:
        is_lesser = finding["severity"] != result["status"]
        yield ("Warning: " if is_lesser else "") + text.printable(finding["message"])
