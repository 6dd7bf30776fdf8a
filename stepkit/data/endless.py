"""Reads a source outside a run: one pass, or pass after pass, so that sources of different lengths can be zipped."""

from collections.abc import Iterator
from typing import Any

from stepkit.data.stream import Stream


def endless(source: Any, seed: int) -> Iterator[Any]:
    """The batches of any source, pass after pass. Zip two for unpaired data.

    Args:
        source: Anything that a recipe takes as data, such as `Arrays` or a `tf.data.Dataset`.
        seed: Decides the order of each pass, where the source shuffles. Inside `EachPass`, use the seed it gives.

    Returns:
        An iterator of batches that never ends. Train on it with `steps_per_epoch` or `steps`.

    Raises:
        StepkitError: When it is read, if `source` is no source of batches, or has none.

    Example:
        >>> cats, dogs = stepkit.Arrays(np.zeros((6, 3)), 2), stepkit.Arrays(np.ones((10, 3)), 2)
        >>> pairs = stepkit.EachPass(lambda seed: zip(stepkit.endless(cats, seed), stepkit.endless(dogs, seed + 1)))
        >>> [batch.shape for batch in next(pairs.make(0))]
        [(2, 3), (2, 3)]
    """
    stream = Stream(source, seed, for_training=True)
    while True:
        current = stream.upcoming()
        batch = current.peek()
        stream.moved(current.skip(1))
        yield batch


def one_pass(source: Any) -> Iterator[Any]:
    stream = Stream(source, 0, for_training=False)
    while not (current := stream.current).ended:
        yield current.peek()
        stream.moved(current.skip(1))
