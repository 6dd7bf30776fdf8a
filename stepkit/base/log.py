"""How any layer tells the user something. A run shows these messages and keeps them in its log."""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from stepkit.base.process.borrowing import borrowing

Item = TypeVar("Item")

logger = logging.getLogger("stepkit")


class _Router(logging.Handler):
    """Hands a message to the newest run of its thread. One from a replica's thread goes to the newest of all."""

    def __init__(self) -> None:
        super().__init__()
        self.runs: list[tuple[int, logging.Handler]] = []

    def emit(self, record: logging.LogRecord) -> None:
        own = [each for each in self.runs if each[0] == threading.get_ident()]
        for _, handler in (own or self.runs)[-1:]:
            handler.handle(record)


_router = _Router()


@contextmanager
def sending_messages_to(handler: logging.Handler) -> Iterator[None]:
    def configure(settings: tuple[Any, bool, int]) -> None:
        logger.handlers, logger.propagate, level = settings
        logger.setLevel(level)

    with borrowing(logger, lambda: (logger.handlers, logger.propagate, logger.level), configure):
        configure(([_router], False, logging.INFO))
        _router.runs.append(run := (threading.get_ident(), handler))
        try:
            yield
        finally:
            _router.runs.remove(run)


def with_progress(title: str, items: Iterable[Item], total: int, stride: int = 1) -> Iterator[Item]:
    """A run shows how far the items have been gone through. Each stands for `stride` of the total."""
    for index, item in enumerate(items):
        logger.info(title, extra={"progress": (index * stride, total)})
        yield item
