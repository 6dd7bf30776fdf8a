"""`stepkit.endless`."""

from collections.abc import Iterator
from typing import Any

from stepkit.data.stream import Stream


def endless(source: Any, seed: int) -> Iterator[Any]:
    """The batches of any source, pass after pass, each in a new order. Zip two for unpaired data."""
    stream = Stream(source, seed, for_training=True)
    while True:
        current = stream.upcoming()
        batch = current.peek()
        stream.moved(current.skip(1))
        yield batch
