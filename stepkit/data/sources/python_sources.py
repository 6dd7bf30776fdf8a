"""What a source that is Python code tells of itself, and what it is told."""

import itertools
from collections.abc import Iterable, Sized
from typing import Any

import keras

from stepkit.compat.global_rng import keeping_global_randomness, seed_globals
from stepkit.data.sources.attributes import holds_an_iterator
from stepkit.data.sources.generators import Generators, unpacked


def pass_over(source: Any, passes: Iterable[tuple[int, bytes]]) -> None:
    """Does to a source all that whole passes do, but load. Each is its seed and what it had drawn by its end."""
    generators, is_iterated = Generators(source), not is_indexed(source)
    with keeping_global_randomness():
        for seed, drawn_by_its_end in passes:
            seed_globals(seed, "iterate")
            notify(source, "on_epoch_begin")
            if is_iterated:
                iter(source)  # It may count its passes.
            if drawn_by_its_end:
                generators = generators if generators.are_those_of(source) else Generators(source)
                generators.write(unpacked(drawn_by_its_end))
            notify(source, "on_epoch_end")


def is_indexed(source: Any) -> bool:
    """Whether a pass is `source[0]`, `source[1]` and so on."""
    if isinstance(source, keras.utils.PyDataset):
        plain = getattr(keras.utils.PyDataset, "__iter__", None)
        return getattr(source, "workers", 1) > 1 or getattr(type(source), "__iter__", None) is plain
    has_items = isinstance(source, Sized) and hasattr(source, "__getitem__")
    return type(source) in (list, tuple) or (has_items and not isinstance(source, Iterable))


def length_of(source: Any) -> tuple[int | None, bool]:
    """The number of batches if it is known, and whether the source is known to be endless."""
    try:
        if isinstance(source, keras.utils.PyDataset):
            return source.num_batches, source.num_batches is None
        return len(source), False
    except NotImplementedError:  # Keras takes a PyDataset with no length as endless.
        return None, isinstance(source, keras.utils.PyDataset)
    except TypeError:
        return None, isinstance(source, itertools.count | itertools.cycle)


def obstacle(source: Any) -> str | None:
    if not is_indexed(source):
        return "it has no index, and its iterator has no get_state and set_state"
    return "it holds an iterator, and has no get_state and set_state" if holds_an_iterator(source) else None


def notify(source: Any, event: str) -> None:
    if callable(listener := getattr(source, event, None)):
        listener()
