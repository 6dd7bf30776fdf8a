"""The base of the metrics that compare a real set with a generated one."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger
from stepkit.compat.functions import unconverted
from stepkit.data.endless import one_pass
from stepkit.distribute.gathering import gather
from stepkit.distribute.replicas import replica_count
from stepkit.metrics.extractors import extractor_for
from stepkit.metrics.requiring import requiring
from stepkit.metrics.summaries import Summary

_REAL_BATCH = 64  # For a real set that comes as one array.
_UNEQUAL_WIDTH = "The extractor gives some samples more features than others. Give all samples one shape, or pool."

# Not an attribute, since a step whose attributes change is traced anew.
_warned: weakref.WeakSet[Any] = weakref.WeakSet()


class Comparison(keras.Metric):  # type: ignore[misc]
    _fewest = 2  # In each set, or there is no figure.

    def __init__(self, extractor: Any, real: Any, name: str, summary: Callable[[], Summary]) -> None:
        super().__init__(name=name, dtype="float64")
        self.extractor = extractor_for(extractor)
        self._real_count, self._count, self._width = (
            self.add_variable([], "zeros", "float64", aggregation="only_first_replica", name=each)
            for each in ("real_count", "count", "width")
        )
        self._real, self._generated = summary(), summary()
        self._fixed = None if real is None else self._summarised(real)

    @unconverted
    def update_state(self, real: Any = None, generated: Any = None, sample_weight: None = None) -> None:
        """Adds a batch to each set. Call it on every replica.

        Args:
            real: A batch of real samples, or None. It is ignored if the metric was made with `real`.
            generated: A batch of generated samples, of any length, or None.
            sample_weight: Only None, which Keras passes.

        Raises:
            StepkitError: The samples do not suit the extractor, or the metric was made for other devices.
        """
        if sample_weight is not None:
            raise StepkitError(f"{self._title} counts all samples alike. Leave out sample_weight.")
        if _is_in_a_replica() and not isinstance(self._count.value, tf.distribute.DistributedValues):
            raise StepkitError(f"{self._title} was made for one device. Make it in the step, or in strategy.scope().")
        if real is not None and self._fixed is None:
            self._add(self.extractor(real, is_real=True), self._real, self._real_count)
        if generated is not None:
            self._add(self.extractor(generated), self._generated, self._count)

    @unconverted
    def result(self) -> tf.Tensor:
        """The figure for all that was added since the last reset, on all replicas.

        Returns:
            A float64 scalar. It is NaN if a set has too few samples for any figure, or features that are not finite.
        """
        real_count, count = (each.value.read_value() for each in (self._real_count, self._count))
        state = [*(self._fixed or [real_count, *self._real.read()]), count, *self._generated.read()]
        if not tf.executing_eagerly():  # In a graph, it is asked for after each batch, so it does not warn.
            return tf.ensure_shape(tf.numpy_function(self._figure, state, tf.float64, stateful=False), [])
        self._warn_of_few(int(state[0]), int(count), state[1].shape[-1])
        return tf.constant(self._figure(*(each.numpy() for each in state)))

    def reset_state(self) -> None:
        """Forgets the samples, apart from a real set that the metric was made with."""
        super().reset_state()
        self._real.clear()
        self._generated.clear()

    def get_config(self) -> dict[str, Any]:
        return {"extractor": self.extractor.name, "name": self.name}

    @property
    def caption(self) -> str:
        """What stepkit prints beside the figure."""
        return f"in {self.extractor.name} features"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} name={self.name} extractor={self.extractor.name}>"

    @property
    def _title(self) -> str:
        return f"{type(self).__name__} ({self.extractor.name})"

    def _measure(self, real: list[np.ndarray], generated: list[np.ndarray]) -> float:
        """From the count and the summary of each set."""
        raise NotImplementedError

    def _enough(self, width: int) -> int:
        """With fewer samples in a set, the figure is mostly bias and chance."""
        return max(100, self._fewest)

    def _add(self, features: tf.Tensor, summary: Summary, count: keras.Variable) -> None:
        features = gather(features) if _is_in_a_replica() else features
        rows, width = tf.unstack(tf.cast(tf.shape(features), tf.float64))
        so_far, known = count.value.read_value(), self._width.value.read_value()
        with requiring(tf.equal(known, 0) | tf.equal(known, width), _UNEQUAL_WIDTH):
            summary.add(tf.identity(features), so_far)
        count.assign(so_far + rows)
        self._width.assign(width)

    def _figure(self, *state: np.ndarray) -> np.float64:
        real, generated = list(state[: len(state) // 2]), list(state[len(state) // 2 :])
        if min(real[0], generated[0]) < self._fewest or not all(np.isfinite(each).all() for each in state):
            return np.float64(math.nan)
        if real[1].shape[-1] != generated[1].shape[-1]:
            raise StepkitError(_UNEQUAL_WIDTH)
        return np.float64(self._measure(real, generated))

    def _warn_of_few(self, real: int, generated: int, width: int) -> None:
        is_in_use = generated or (real and not self._fixed)
        if is_in_use and min(real, generated) < (enough := self._enough(width)) and self not in _warned:
            _warned.add(self)
            logger.warning(
                f"{self._title} has too few samples to be trusted: {real:,} real and {generated:,} generated. Give it "
                f"at least {enough:,} of each, and thousands for a figure to publish.",
                extra={"has_check": True},  # `check` evaluates only a few batches.
            )

    def _summarised(self, real: Any) -> list[tf.Tensor]:
        """As plain tensors, which no reset and no checkpoint touches."""
        for batch in _batches_of(real):
            self._add(self.extractor(batch, is_real=True), self._real, self._real_count)
        fixed = [self._real_count.value.read_value(), *self._real.read()]
        if fixed[0] < self._fewest:
            raise StepkitError(f"The real set of {self._title} is too small. Give {self._fewest} samples or more.")
        self.reset_state()
        return fixed


def _is_in_a_replica() -> bool:
    """One of several."""
    return replica_count() > 1 and not tf.distribute.in_cross_replica_context()


def _batches_of(real: Any) -> Iterator[Any]:
    if isinstance(real, np.ndarray | tf.Tensor):
        yield from (real[start : start + _REAL_BATCH] for start in range(0, len(real), _REAL_BATCH))
        return
    if isinstance(real, tf.data.Dataset) and real.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise StepkitError("The real set is endless. Leave out its repeat(), or end it with take().")
    for batch in one_pass(real):
        if isinstance(batch, Mapping):
            raise StepkitError("The real set gives dicts. Give batches of samples alone, or tuples that begin so.")
        yield batch[0] if isinstance(batch, tuple) else batch
