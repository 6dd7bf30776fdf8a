"""The display in a notebook: one output with the progress, the curves so far and the latest samples."""

import math
import time
from collections import deque
from collections.abc import Iterable, Mapping

from stepkit.base.epoch import Row
from stepkit.report import text
from stepkit.report.displays.display import Activity, PlainDisplay
from stepkit.report.displays.kernel import Output
from stepkit.report.html import markup
from stepkit.report.html.curves import Curves
from stepkit.report.html.pictures import pictures

_BYTES_PER_SECOND = 250_000
_MOST_TIME_SHARE = 0.02  # Of the run's time, for drawing.
_BURST_SECONDS = 3.0  # How far news may run ahead of the pace.
_MOST_MESSAGES = 20  # Of each kind.


class NotebookDisplay(PlainDisplay):
    """Each update sends the whole output, so the larger that is, the longer the next one waits."""

    seconds_between_activity = 0.5
    draws = True

    def __init__(self) -> None:
        self._output = Output()
        self._summary: list[tuple[str, str]] = []
        self._warnings: list[str] = []
        self._notes: deque[str] = deque(maxlen=_MOST_MESSAGES)
        self._activity: Activity | None = Activity("starting", 0, None)
        self._share: float | None = None
        self._result: tuple[str, Mapping[str, float], str] = ("", {}, "")
        self._curves = Curves()
        self._pictures = ""
        self._due = self._last_result = -math.inf
        self._results_are_rare = True
        self._is_stale = self._has_shown_progress = False
        self._show()

    def wants_activity(self) -> bool:
        is_about_to_train = bool(self._summary) and not self._has_shown_progress
        return is_about_to_train or time.monotonic() >= self._due

    def activity(self, activity: Activity) -> None:
        self._activity, self._has_shown_progress = activity, bool(self._summary)
        if activity.share_of_run is not None:
            self._share = activity.share_of_run
        self._show()

    def summary(self, rows: list[tuple[str, str]]) -> None:
        self._summary = rows
        self._show_news()

    def earlier(self, rows: Iterable[Row]) -> None:
        self._curves = Curves(rows)

    def plot(self, values: Mapping[str, float], iteration: int) -> None:
        self._curves.add(values, iteration)

    def result(self, title: str, values: Mapping[str, float], note: str) -> None:
        now = time.monotonic()
        self._result = title, values, note
        self._results_are_rare, self._last_result = now - self._last_result > _BURST_SECONDS, now
        self._show_news(can_wait=not self._results_are_rare)

    def pictures(self, pngs: Mapping[str, bytes]) -> None:
        self._pictures = pictures(pngs)
        self._show_news(can_wait=not self._results_are_rare)

    def line(self, line: str) -> None:
        self._notes.append(line)
        self._show_news()

    def warning(self, message: str) -> None:
        self._warnings.append(message)
        self._show_news()

    def close(self) -> None:
        if self._activity is not None or self._is_stale:
            self._activity = None
            self._show()

    def _show_news(self, *, can_wait: bool = False) -> None:
        """What waits comes with the next activity."""
        self._is_stale = True
        if not can_wait and time.monotonic() >= self._due - _BURST_SECONDS:
            self._show()

    def _show(self) -> None:
        began = time.thread_time()
        html = self._html()
        self._output.show(html, self._plain())
        costs = len(html) / _BYTES_PER_SECOND, (time.thread_time() - began) / _MOST_TIME_SHARE
        self._due = max(self._due, time.monotonic()) + max(self.seconds_between_activity, *costs)
        self._is_stale = False

    def _html(self) -> str:
        title, _, note = self._result
        warning = markup.span("Warning: ", f"color:{markup.ORANGE};{markup.BOLD}")
        return markup.page(
            markup.facts(self._summary),
            *(markup.block(warning + markup.escaped(each)) for each in self._shown_warnings()),
            *(markup.block(markup.escaped(each)) for each in self._notes),
            self._progress(),
            markup.row([markup.span(title, markup.BOLD), markup.span(note, markup.DIM)] if title else []),
            self._curves.html(),
            self._pictures,
        )

    def _progress(self) -> str:
        """The bar is for the whole run, if its length is known."""
        if (now := self._activity) is None:
            return ""
        own_share = now.done / now.total if now.total else None
        figures = (now.figures() + now.remark()).split("  ") if now.done or now.total else []
        return (
            markup.row([markup.span(now.title, markup.BOLD), *map(markup.escaped, figures)])
            + markup.bar(own_share if self._share is None else self._share)
            + markup.block(markup.values(now.values) or "&nbsp;")  # Or the curves would jump.
        )

    def _plain(self) -> str:
        title, values, note = self._result
        lines = [
            *(f"{label}: {value}" for label, value in self._summary),
            *(f"Warning: {each}" for each in self._shown_warnings()),
            "  ".join(filter(None, [title, text.joined(values)[:2000], note])),
            *self._notes,
            f"{self._activity.title}  {self._activity.figures()}" if self._activity else "",
        ]
        return "\n".join(filter(None, lines))

    def _shown_warnings(self) -> list[str]:
        more = len(self._warnings) - _MOST_MESSAGES
        rest = [f"There are {more:,} more. A run with a folder has them all in log.txt."] if more > 0 else []
        return self._warnings[:_MOST_MESSAGES] + rest
