"""The display on a terminal, with a live progress bar. All that it prints is `Text`, so nothing is markup."""

import sys
import time
from collections.abc import Mapping
from typing import TextIO, cast

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from stepkit.report import text
from stepkit.report.displays.display import Activity, PlainDisplay, Unfailing


def open_terminal(*, debugging: bool) -> PlainDisplay:
    """A live display would draw over a debugger's prompt."""
    console = Console(file=cast(TextIO, Unfailing(sys.stdout)), highlight=False)
    is_live = sys.stdout.isatty() and console.is_interactive and not console.is_jupyter
    return TerminalDisplay(console) if is_live and not debugging else PlainDisplay()


class TerminalDisplay(PlainDisplay):
    seconds_between_activity = 0.1

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stderr=sys.stderr.isatty())

    def activity(self, activity: Activity) -> None:
        bar = Table.grid(padding=(0, 2))
        bar.add_row(
            Text(activity.title, style="bold cyan", no_wrap=True),
            ProgressBar(activity.total, activity.done, width=max(10, min(40, self._console.width - 62))),
            Text(activity.figures(), no_wrap=True),
        )
        self._live.update(Group(bar, _styled(activity.values).append(activity.remark(), "yellow")))
        self._live.start()
        self._live.refresh()
        self._last_shown = time.monotonic()

    def summary(self, rows: list[tuple[str, str]]) -> None:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim")
        table.add_column(overflow="fold")
        for row in rows:
            table.add_row(*map(Text, row))
        self._console.print(table, end="\n\n")

    def result(self, title: str, values: Mapping[str, float], note: str) -> None:
        self._console.print(Text("  ").join(filter(None, [Text(title, "bold"), _styled(values), Text(note, "dim")])))

    def line(self, line: str) -> None:
        self._print(Text(line))

    def warning(self, message: str) -> None:
        self._print(Text.assemble(("Warning: ", "bold yellow"), message))

    def close(self) -> None:
        self._live.stop()

    def _print(self, line: Text) -> None:
        self._console.print(line, soft_wrap=True)  # The terminal wraps it, so that a path can be copied whole.


def _styled(values: Mapping[str, float]) -> Text:
    return Text("  ").join(Text.assemble((name, "dim"), " ", value) for name, value in text.pairs(values))
