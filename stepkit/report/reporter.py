"""Sends what a run has to say to the display, the records and the user's loggers."""

import logging
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from stepkit.base.epoch import Logger, Row, Values
from stepkit.base.errors import RunFailed
from stepkit.base.log import sending_messages_to
from stepkit.base.urls import without_secrets
from stepkit.report import text
from stepkit.report.displays.display import Activity, PlainDisplay, QuietDisplay, SilentDisplay
from stepkit.report.displays.kernel import is_notebook
from stepkit.report.displays.notebook import NotebookDisplay
from stepkit.report.displays.terminal import open_terminal
from stepkit.report.grids import Grid
from stepkit.report.log_file import stamped
from stepkit.report.loggers.audience import Audience
from stepkit.report.records import Records
from stepkit.store.folder import RunFolder


class Reporter(logging.Handler):
    """As a handler, it also takes the messages of every layer. Each warning is given once."""

    def __init__(self, display: PlainDisplay, loggers: Sequence[Logger]) -> None:
        super().__init__()
        self.display = display
        self.records: Records | None = None
        self.audience = Audience(loggers)
        self._early_lines: list[str] | None = []  # Said before the run had a folder.
        self._warned: set[str] = set()

    def begin_records(self, folder: RunFolder | None, kept_through: int) -> None:
        early, self._early_lines = self._early_lines or [], None
        if folder is not None:
            self.records = Records(folder, kept_through)
            self.records.log("".join(early))

    def show_earlier(self, history: list[Row], iteration: int) -> None:
        """What the run had logged and drawn by that step, in its earlier starts."""
        if self.display.draws and self.records is not None and iteration:
            points = self.records.earlier_points() | {row["iteration"]: row for row in history}
            self.display.earlier({**points[step], "iteration": step} for step in sorted(points))
            self.display.pictures(self.records.latest_pictures(iteration))

    def summary(self, rows: list[tuple[str, str]]) -> None:
        rows = [(text.printable(label), text.printable(value)) for label, value in rows]
        self.display.summary(rows)
        for label, value in rows:
            self._log(f"{label}: {value}")

    def point(self, title: str, values: Values, iteration: int, note: str, unshown: Container[str]) -> None:
        self.display.plot(values, iteration)
        self.display.result(title, {name: value for name, value in values.items() if name not in unshown}, note)
        self._log("  ".join(filter(None, [title, text.joined(values), note])))
        if self.records is not None:
            self.records.scalars(values, iteration)
        self.audience.values(values, iteration)

    @property
    def wants_samples(self) -> bool:
        return self.display.draws or self.audience.wants_samples

    def pictures(self, grids: Mapping[str, Grid], iteration: int) -> None:
        if self.records is not None:
            self.records.pictures(grids, iteration)
        pngs = {name: grid.png for name, grid in grids.items()}
        self.display.pictures(pngs)
        self.audience.samples(pngs, iteration)

    def finish(self) -> None:
        """What is said later reaches only the display, since the run has let go of its folder."""
        records, self.records = self.records, None
        self.display.close()
        if records is not None:
            with suppress(RunFailed):  # Every event was flushed, or its failure raised, as it was written.
                records.close()

    @contextmanager
    def logging_failure(self) -> Iterator[None]:
        """For the log only: whoever catches the error shows it."""
        try:
            yield
        except BaseException as error:
            with suppress(RunFailed):  # The disk may be the cause.
                self._log(text.printable(f"Ended by {type(error).__name__}: {error}"))
            raise

    def emit(self, record: logging.LogRecord) -> None:
        message = text.printable(record.getMessage())
        if progress := getattr(record, "progress", None):
            if self.display.wants_activity():
                self.display.activity(Activity(message, *progress))
        elif record.levelno < logging.WARNING:
            self.display.line(message)
            self._log(message)
        elif message not in self._warned:
            self._warned.add(message)
            self.display.warning(message)
            self._log(f"Warning: {message}")

    def _log(self, line: str) -> None:
        line = without_secrets(line)
        if self.records is not None:
            self.records.log(stamped(line))
        elif self._early_lines is not None:
            self._early_lines.append(stamped(line))


@contextmanager
def reporting(loggers: Sequence[Logger], *, debugging: bool, is_chief: bool, verbose: int = 1) -> Iterator[Reporter]:
    reporter = Reporter(_open_display(verbose, debugging), loggers) if is_chief else Reporter(SilentDisplay(), ())
    with sending_messages_to(reporter), reporter.audience.ending():
        try:
            yield reporter
        finally:
            reporter.finish()


def _open_display(verbose: int, debugging: bool) -> PlainDisplay:
    """`verbose` is as in Keras: 0 shows only warnings, and 2 plain lines."""
    if verbose in (0, 2):
        return PlainDisplay() if verbose else QuietDisplay()
    return NotebookDisplay() if is_notebook() else open_terminal(debugging=debugging)
