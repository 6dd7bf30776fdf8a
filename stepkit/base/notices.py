"""How any layer tells the user something. A run shows these messages and keeps them in its log."""

import logging
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

notices = logging.getLogger("stepkit")


def with_progress(title: str, items: Iterable[Item], total: int, stride: int = 1) -> Iterator[Item]:
    """A run shows how far the items have been gone through. Each stands for `stride` of the total."""
    for index, item in enumerate(items):
        notices.info(title, extra={"progress": (index * stride, total)})
        yield item
