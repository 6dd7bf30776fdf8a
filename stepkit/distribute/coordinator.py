"""The processes that run one job, and how they agree. Every one of them makes the same calls in the same order."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from stepkit.base.errors import RunFailed

Value = TypeVar("Value")


class Coordinator:
    """A process by itself. `workers.Workers` is the coordinator of a cluster."""

    size = 1
    index = 0

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def gather(self, topic: str, value: Value) -> list[Value]:
        """Each worker's value, the chief's first. It travels as JSON."""
        return [value]

    def gather_bytes(self, topic: str, content: bytes) -> list[bytes]:
        return [content]

    def from_chief(self, topic: str, value: Value) -> Value:
        return self.gather(topic, value)[0]

    def first(self, topic: str, value: Value | None) -> Value | None:
        """The value of the first worker that has one."""
        return next((each for each in self.gather(topic, value) if each is not None), None)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around a whole job. Whatever ends one worker ends all."""
        yield

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turns TensorFlow's errors about another worker into one that names it."""
        yield

    @contextmanager
    def together(self) -> Iterator[None]:
        """What any worker raises inside, all raise by its end."""
        yield

    def can_save_after(self, error: Exception) -> bool:
        """For an error out of `together`. All workers get the same answer."""
        return not isinstance(error, RunFailed)
