"""What one optimizer minimises in one call of `minimize`."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from stepkit.base.log import logger
from stepkit.distribute.replicas import replica_count, sum_over_replicas
from stepkit.optimize.applying import NoGradient
from stepkit.optimize.gradients import Gradients, added, times
from stepkit.optimize.loss_scale import provide_scaling, scaled
from stepkit.optimize.micro_batches.open_mean import OpenMean, as_mean
from stepkit.optimize.slots import build_optimizer
from stepkit.optimize.updates import Update, distinct
from stepkit.step.logs.terms import Mean, sum_and_weight

AddedLosses = list[tuple[keras.Layer, tf.Tensor]]


class Piece(NamedTuple):
    """What one forward pass was given."""

    rows: Any
    whole_rows: Any = None  # Of the global batch, if this is a micro-batch.


class _Part(NamedTuple):
    loss: tf.Tensor  # The parts of all replicas and micro-batches add up to the loss.
    variables: list[Any]
    name: str | None = None  # Of the user's loss. The models' own terms have none.


class _OpenPart(NamedTuple):
    mean: OpenMean
    sums: list[tf.Tensor]
    parts: list[_Part]  # Each of the sums over `guess`, which keeps float16 gradients in their usual range.
    guess: tf.Tensor


class Objective:
    """Make it and add to it under the tape, after a forward pass. Each `backward` then takes up what was added."""

    def __init__(self, updates: list[Update], *, in_float16: bool) -> None:
        self.optimizer = updates[0].optimizer
        self.variables = distinct(each for update in updates for each in update.variables())
        self._updates = [update for update in updates if update.variables()]
        self._layers = {id(layer) for update in updates for layer in update.layers()}
        self._parts: list[_Part] = []
        self._open_parts: list[_OpenPart] = []
        self._open_means: dict[tuple[str | None, int], OpenMean] = {}
        self._gradients: Gradients = [None] * len(self.variables)
        self._lacking_gradients = {update.loss_name for update in self._updates}
        possible = distinct(each for update in updates for each in update.thawable_variables())
        build_optimizer(self.optimizer, self.variables, possible)
        provide_scaling(self.optimizer, in_float16=in_float16)

    def owns(self, layer: keras.Layer) -> bool:
        """Whether the layer is in an updated model, or is itself updated through its variables."""
        its_variables = set(map(id, layer.trainable_variables))
        return id(layer) in self._layers or set() < its_variables <= set(map(id, self.variables))

    def add_losses(self, losses: Mapping[str, list[Any]], added: AddedLosses, piece: Piece) -> None:
        own_terms = [Mean(tf.reduce_sum(term)) for layer, term in added if self.owns(layer)]
        for update in self._updates:
            name, variables = update.loss_name, update.variables()
            terms = losses[name]
            if len(variables) == len(self.variables):  # One backward pass then serves both.
                terms, own_terms = terms + own_terms, []
            self._add_terms(name, terms, variables, piece)
        if own_terms:
            self._add_terms(None, own_terms, self.variables, piece)

    def add_penalties(self, penalised: set[int]) -> None:
        """Adds the regulariser of each variable whose id is not in `penalised`, and then its id to that."""
        variables = [
            variable
            for variable in self.variables
            if getattr(variable, "regularizer", None) is not None and id(variable) not in penalised
        ]
        penalised.update(map(id, variables))
        if variables:
            penalties = [tf.reduce_sum(variable.regularizer(variable)) for variable in variables]
            self._parts.append(self._part(tf.add_n(_in_one_dtype(penalties)) / replica_count(), variables))

    def backward(self, tape: tf.GradientTape) -> None:
        for part in self._parts:
            self._gradients = added(self._gradients, self._gradients_of(part, tape))
        for each in self._open_parts:
            each.mean.add(each.sums, [times(self._gradients_of(part, tape), each.guess) for part in each.parts])
        self._parts, self._open_parts = [], []
        for update in self._updates:
            if update.loss_name in self._lacking_gradients:
                raise NoGradient(f"The loss '{update.loss_name}'", update.variables())

    def totals(self) -> Gradients:
        """All that `backward` has added up."""
        return self._gradients + [total for mean in self._open_means.values() for total in mean.totals()]

    def set_totals(self, totals: Iterator[Any]) -> None:
        self._gradients = [next(totals) for _ in self._gradients]
        for mean in self._open_means.values():
            mean.set_totals(totals)

    def copy(self) -> "Objective":
        """With totals of its own."""
        other = copy.copy(self)
        other._parts, other._open_parts = [], []
        other._open_means = {key: copy.copy(mean) for key, mean in self._open_means.items()}
        return other

    def gradients(self) -> Gradients:
        """This replica's part."""
        totals = self._gradients
        for mean in self._open_means.values():
            totals = added(totals, mean.gradients())
        return totals

    def _add_terms(self, name: str | None, terms: list[Any], variables: list[Any], piece: Piece) -> None:
        label = name or "add_loss"
        if piece.whole_rows is None:
            self._parts.append(self._part(_global_mean(label, terms, piece.rows), variables, name))
            return
        totals = []
        for index, term in enumerate(terms):
            if (mean := as_mean(term)) is not None:
                totals.append(sum_and_weight(label, mean, piece.rows)[0])
                continue
            total, weight = sum_and_weight(label, term, piece.rows)
            sums = [total, tf.cast(weight, total.dtype)]
            to_whole = tf.cast(piece.whole_rows, total.dtype) / tf.cast(tf.maximum(piece.rows, 1), total.dtype)
            guess = tf.stop_gradient(tf.where(tf.equal(sums[1], 0), tf.ones_like(total), sums[1] * to_whole))
            open_mean = self._open_means.setdefault((name, index), OpenMean(len(self.variables)))
            parts = [self._part(each / guess, variables, name) for each in sums]
            self._open_parts.append(_OpenPart(open_mean, sums, parts, guess))
        if totals:
            total = tf.add_n(_in_one_dtype(totals))
            self._parts.append(self._part(total / tf.cast(piece.whole_rows, total.dtype), variables, name))

    def _part(self, loss: tf.Tensor, variables: list[Any], name: str | None = None) -> _Part:
        return _Part(scaled(self.optimizer, loss), variables, name)

    def _gradients_of(self, part: _Part, tape: tf.GradientTape) -> Gradients:
        found = dict(zip(map(id, part.variables), tape.gradient(part.loss, part.variables), strict=True))
        if part.name is not None and any(gradient is not None for gradient in found.values()):
            self._lacking_gradients.discard(part.name)
        return [found.get(id(variable)) for variable in self.variables]


def warn_of_unclaimed(added: AddedLosses, objectives: list[Objective], tape: tf.GradientTape) -> None:
    """Names each `add_loss` term that would have changed an update, had its layer been listed."""
    variables = [variable for objective in objectives for variable in objective.variables]
    for layer, term in added:
        if not variables or any(objective.owns(layer) for objective in objectives):
            continue
        if any(gradient is not None for gradient in tape.gradient(term, variables)):
            logger.warning(
                f"The layer '{layer.name}' adds a loss that minimize leaves out, since it is in none of the "
                "models that this call updates. To count it, list the layer with what is to be trained."
            )


def _global_mean(name: str, terms: list[Any], rows: Any) -> tf.Tensor:
    totals, weights = zip(*(sum_and_weight(name, term, rows) for term in terms), strict=True)
    sums = _in_one_dtype(list(totals))
    divisors = sum_over_replicas([tf.cast(weight, sums[0].dtype) for weight in weights])
    return tf.add_n([tf.math.divide_no_nan(total, weight) for total, weight in zip(sums, divisors, strict=True)])


def _in_one_dtype(numbers: list[tf.Tensor]) -> list[tf.Tensor]:
    dtype = tf.float64 if any(number.dtype == tf.float64 for number in numbers) else tf.float32
    return [tf.cast(number, dtype) for number in numbers]
