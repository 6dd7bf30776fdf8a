"""The running means of the values that a step returns. They stay on the device until they are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from stepkit.base.epoch import Values
from stepkit.step.logs.terms import Mean, is_bare_scalar, sum_and_weight, terms_of

Slot = tuple[str, int]  # A name, and the index of a term: the terms of a list are averaged apart, then added.
Parts = dict[Slot, tf.Tensor]  # A sum and a weight each.

_LAST = -1  # The index of a slot that each step overwrites.


@dataclass(frozen=True, eq=False)
class Last:
    """A scalar that is logged as the latest step gave it, as `Model.fit` does."""

    scalar: Any


def parts_of(logs: Mapping[Any, Any], rows: Any, prefix: str = "") -> Parts:
    """What one replica adds in one step."""
    parts: Parts = {}
    for key, value in logs.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            parts.update(parts_of(value, rows, f"{name}/"))
            continue
        terms = enumerate([] if value is None else terms_of(value))
        for index, term in [(_LAST, Mean(value.scalar))] if isinstance(value, Last) else terms:
            pair = tf.stack([tf.cast(number, tf.float64) for number in sum_and_weight(name, term, rows)])
            if is_bare_scalar(name, term) and tf.distribute.get_strategy().num_replicas_in_sync > 1:
                is_mean_of_nothing = tf.equal(rows, 0) & tf.math.is_nan(pair[0])
                pair = tf.where(is_mean_of_nothing, tf.zeros_like(pair), pair)
            parts[name, index] = pair
    return parts


class Sums:
    """One row of totals a slot. Each step adds to it in turn, so the length of a call cannot change its bits."""

    def __init__(self) -> None:
        self._slots: dict[Slot, int] = {}
        self.totals = tf.zeros([0, 2], tf.float64)

    def reserve(self, slots: list[Slot]) -> list[int]:
        """The row of each slot."""
        rows = [self._slots.setdefault(slot, len(self._slots)) for slot in slots]
        if missing := len(self._slots) - self.totals.shape[0]:
            with tf.init_scope():
                self.totals = tf.pad(self.totals, [[0, missing], [0, 0]])
        return rows

    def added(self, totals: tf.Tensor, rows: list[int], pairs: tf.Tensor) -> tf.Tensor:
        """No scatter, which a deterministic GPU leaves to the host, and no product, which would spread a NaN."""
        if not rows:
            return totals
        if any(is_last := [index == _LAST for _, index in self._slots][: max(rows) + 1]):
            is_last = [each and row in rows for row, each in enumerate(is_last)]
            totals = tf.where(
                tf.pad(is_last, [[0, tf.shape(totals)[0] - len(is_last)]])[:, None], tf.zeros_like(totals), totals
            )
        span = range(max(rows) + 1)
        if rows != list(span):
            sources = {row: index for index, row in enumerate(rows)}
            pairs = tf.gather(tf.pad(pairs, [[0, 1], [0, 0]]), [sources.get(row, len(rows)) for row in span])
        # A later trace may reserve more rows.
        return totals + tf.pad(pairs, [[0, tf.shape(totals)[0] - len(span)], [0, 0]])

    def read(self) -> Values:
        """Waits for the device. A value that no step has returned is left out."""
        means: Values = {}
        for (name, _), (total, weight) in zip(self._slots, self.totals.numpy().tolist(), strict=True):
            if weight != 0:
                means[name] = means.get(name, 0.0) + total / weight
        return means

    def reset(self) -> None:
        self.totals = tf.zeros_like(self.totals)

    def rewind(self, totals: tf.Tensor) -> None:
        """To totals from earlier, which may have had fewer rows."""
        self.totals = tf.pad(totals, [[0, len(self._slots) - totals.shape[0]], [0, 0]])

    def saved(self) -> list[tuple[str, int, str, str]]:
        """As text, since JSON has no NaN."""
        pairs = zip(self._slots, self.totals.numpy().tolist(), strict=True)
        return [(name, index, repr(total), repr(weight)) for (name, index), (total, weight) in pairs]

    def resume(self, saved: list[tuple[str, int, str, str]]) -> None:
        rows = self.reserve([(name, index) for name, index, _, _ in saved])
        pairs = tf.constant([[float(total), float(weight)] for _, _, total, weight in saved], tf.float64)
        self.totals = self.added(tf.zeros_like(self.totals), rows, pairs)
