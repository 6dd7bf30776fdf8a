"""Calls a run's loggers: all with the values, and each `Writer` with the rest too."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from stepkit.base.epoch import Logger, Values
from stepkit.base.log import logger
from stepkit.report.loggers.writer import RunInfo, Writer
from stepkit.report.run import status_after


class Audience:
    def __init__(self, loggers: Sequence[Logger]) -> None:
        self.writers = [each for each in loggers if isinstance(each, Writer)]
        self.status = "finished"  # What they are told at the end, unless an error comes first.
        self._loggers = loggers
        self._started: list[Writer] = []
        self._held_back: list[Callable[[], object]] | None = None

    @property
    def wants_samples(self) -> bool:
        return any(type(each).on_samples is not Writer.on_samples for each in self.writers)

    def start(self, run: RunInfo) -> None:
        for writer in self.writers:
            writer.on_start(run)
            self._started.append(writer)

    def values(self, values: Values, iteration: int) -> None:
        for each in self._loggers:
            if self._held_back is not None and isinstance(each, Writer):
                self._held_back.append(functools.partial(each, dict(values), iteration))
            else:
                each(dict(values), iteration)

    def samples(self, pngs: Mapping[str, bytes], iteration: int) -> None:
        for writer in self.writers:
            writer.on_samples(dict(pngs), iteration)

    @contextmanager
    def samples_first(self) -> Iterator[None]:
        """Writers get the values as this ends. So they know a step to be complete, as W&B must before it shows one."""
        self._held_back = []
        try:
            yield
        finally:
            held_back, self._held_back = self._held_back, None
            for call in held_back:
                call()

    @contextmanager
    def ending(self) -> Iterator[None]:
        """Every writer that has started hears of the end. The first error is the one that is raised."""
        try:
            yield
        except BaseException as error:
            _warn_of(self._end(status_after(error)))
            raise
        if errors := self._end(self.status):
            _warn_of(errors[1:])
            raise errors[0]

    def _end(self, status: str) -> list[Exception]:
        errors = []
        for writer in self._started:
            try:
                writer.on_end(status)
            except Exception as error:
                errors.append(error)
        return errors


def _warn_of(errors: list[Exception]) -> None:
    for error in errors:
        logger.warning(f"A logger's on_end has failed too, with {type(error).__name__}: {error}")
