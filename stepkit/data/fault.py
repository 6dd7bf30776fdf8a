"""What a source has raised, kept so that the steps before it can be counted and saved."""

from collections.abc import Iterator
from contextlib import contextmanager


class Fault:
    """A pass reads ahead, so it meets a fault while good batches are yet to be trained on, or counted."""

    def __init__(self) -> None:
        self.error: BaseException | None = None

    @contextmanager
    def deferred(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.error is None:
                self.error = error

    def raise_if_any(self) -> None:
        if self.error is not None:
            raise self.error
