"""What a few seconds of reading tell about a recipe's data."""

import gc
import time
from collections import defaultdict, deque
from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.base.recipe import Recipe
from stepkit.compat import patches
from stepkit.data.batches import components, fingerprint, on_host, spec_of
from stepkit.data.passes import Reading
from stepkit.data.sources.opening import is_single_use
from stepkit.data.specs import Specs
from stepkit.data.stream import Stream
from stepkit.distribute.replicas import row_count
from stepkit.driver.startup.building import BuildSettings, build_step, seeded
from stepkit.training.resolving import resolve

_SECONDS = 4.0
_LEAST_BATCHES, _KEPT_BATCHES, _MOST_BATCHES = 2, 12, 5000
_MOST_EXAMPLES = 500_000
_TELLING_WIDTH = 4  # A narrower leaf, such as a label or an index, does not tell an example by itself.


class Survey:
    """It reads up to two passes of the training data, or one of the evaluation data."""

    def __init__(self, recipe: Recipe, part: str) -> None:
        self.batches: list[Any] = []  # The first few.
        self.odd_batches: dict[str, Any] = {}  # One of another size, and one that is not finite.
        self.fingerprints: list[str] = []
        self.row_counts: set[int] = set()
        self.shapes: set[tuple[Any, ...]] = set()
        self.examples: dict[int | None, list[int]] = defaultdict(list)  # Hashes of each leaf, and under None of all.
        self.first_pass: int | None = None  # Its number of examples, if its end was seen.
        self.recent_traces: deque[list[str]] = deque(maxlen=8)  # What each of the last batches has had traced.
        self.length: int | None = None
        self._specs = Specs()
        self._read(recipe, part)
        gc.collect()  # An iterator that lives on keeps the lock of a half-filled cache.

    def _read(self, recipe: Recipe, part: str) -> None:
        options, parts = recipe.options, resolve(recipe)
        source = seeded(getattr(parts, f"make_{part}"), options.seed)
        stream = Stream(source, options.seed, Reading(prefetch=options.prefetch), for_training=part == "data")
        if stream.reads_the_model:
            settings = BuildSettings(options.steps or 1, options.seed)
            stream.step = build_step(parts.make_step, tf.distribute.get_strategy(), settings, "graph").step
        self.length, total = stream.current.length, stream.current.examples
        passes = 2 if part == "data" and not is_single_use(source) else 1
        deadline = time.monotonic() + _SECONDS
        while passes and not self._has_enough(deadline):
            current = stream.upcoming()
            self._note(on_host(current.peek(), copy=False))
            with patches.noting_traces() as names:
                stream.moved(current.skip(1))
                stream.look()
            self.recent_traces.append(names)
            if current.ended:
                self.first_pass, passes = self.first_pass or len(self.examples[None]), passes - 1
        if self.first_pass is None and total and self.length:  # The size of the last batch is known all the same.
            self.row_counts.add(total - (self.length - 1) * int(row_count(self.batches[0])))

    def _has_enough(self, deadline: float) -> bool:
        count = len(self.fingerprints)
        is_full = count >= _MOST_BATCHES or len(self.examples[None]) >= _MOST_EXAMPLES
        return count >= _LEAST_BATCHES and (is_full or time.monotonic() > deadline)

    def _note(self, batch: Any) -> None:
        arrays, rows = list(map(np.asarray, components(batch))), int(row_count(batch))
        self._specs.index_for(spec_of(batch))  # Refuses a change of structure or dtype.
        if len(self.batches) < _KEPT_BATCHES:
            self.batches.append(batch)
        elif rows not in self.row_counts:
            self.odd_batches["size"] = batch
        if any(each.dtype.kind == "f" and not np.isfinite(each).all() for each in arrays):
            self.odd_batches.setdefault("values", batch)
        self.fingerprints.append(fingerprint(batch))
        self.row_counts.add(rows)
        self.shapes.add(tuple(each.shape for each in arrays))
        leaves = {index: leaf for index, leaf in enumerate(tf.nest.flatten(batch)) if _has_examples(leaf)}
        hashes = {index: _hashes(leaf) for index, leaf in leaves.items()}
        self.examples[None] += map(hash, zip(*hashes.values(), strict=False))
        for index in (index for index, leaf in leaves.items() if _is_telling(leaf)):
            self.examples[index] += hashes[index]


def _has_examples(leaf: Any) -> bool:
    return isinstance(leaf, tf.RaggedTensor) or (isinstance(leaf, np.ndarray) and leaf.ndim > 0)


def _is_telling(leaf: Any) -> bool:
    return not isinstance(leaf, np.ndarray) or leaf.dtype.kind in "USO" or leaf[:1].size >= _TELLING_WIDTH


def _hashes(leaf: Any) -> list[int]:
    if isinstance(leaf, tf.RaggedTensor) or leaf.dtype.kind in "USO":
        return [hash(repr(row)) for row in (leaf.tolist() if isinstance(leaf, np.ndarray) else leaf.to_list())]
    rows = leaf.reshape(len(leaf), leaf[:1].size)
    return [hash(row.tobytes().rstrip(b"\0")) for row in rows]  # Padding makes no other example.
