"""What a run shows as it goes: plain lines here, for a file or a pipe."""

import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TextIO

from stepkit.base.epoch import Row
from stepkit.report import text


@dataclass(frozen=True)
class Activity:
    title: str
    done: int
    total: int | None
    steps_per_second: float | None = None
    seconds_left: float | None = None
    values: Mapping[str, float] = field(default_factory=dict)
    share_of_run: float | None = None
    waiting: float | None = None  # The share of the time, on input.

    def figures(self) -> str:
        figures = [f"{self.done:,}" if self.total is None else f"{self.done:,}/{self.total:,}"]
        if self.steps_per_second is not None:
            figures.append(text.rate(self.steps_per_second))
        if self.seconds_left is not None:
            figures.append(f"{text.duration(self.seconds_left)} left")
        return "  ".join(figures)

    def remark(self) -> str:
        """For the end of a line."""
        return "" if self.waiting is None else f"  ({text.waiting(self.waiting)})"


class PlainDisplay:
    seconds_between_activity = 15.0
    draws = False  # Whether it shows curves and pictures.

    def __init__(self) -> None:
        self._last_shown = time.monotonic()

    def wants_activity(self) -> bool:
        return time.monotonic() - self._last_shown >= self.seconds_between_activity

    def activity(self, activity: Activity) -> None:
        self.line(
            f"  {activity.title}  {activity.figures()}  {text.joined(activity.values)}".rstrip() + activity.remark()
        )

    def summary(self, rows: list[tuple[str, str]]) -> None:
        width = max(len(label) for label, _ in rows)
        for label, value in rows:
            self.line(f"{label:<{width}}  {value}")

    def result(self, title: str, values: Mapping[str, float], note: str) -> None:
        self.line("  ".join(filter(None, [title, text.joined(values), note])))

    def earlier(self, rows: Iterable[Row]) -> None:
        """The points of a run's earlier starts."""

    def plot(self, values: Mapping[str, float], iteration: int) -> None:
        pass

    def pictures(self, pngs: Mapping[str, bytes]) -> None:
        pass

    def line(self, line: str) -> None:
        _print(line, sys.stdout)
        self._last_shown = time.monotonic()

    def warning(self, message: str) -> None:
        _print(f"Warning: {message}", sys.stderr)

    def close(self) -> None:
        pass


class QuietDisplay(PlainDisplay):
    """Shows only warnings."""

    def wants_activity(self) -> bool:
        return False

    def line(self, line: str) -> None:
        pass


class SilentDisplay(QuietDisplay):
    """For every worker but the chief."""

    def warning(self, message: str) -> None:
        pass


class Unfailing:
    """A stream whose reader may be gone: a closed terminal, or a `tee` that Ctrl-C ended. The run has yet to save."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _print(line: str, stream: TextIO | None) -> None:
    if stream is not None:
        print(line, file=Unfailing(stream), flush=True)
