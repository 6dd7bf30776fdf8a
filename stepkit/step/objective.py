"""What one optimizer minimises in one call of `minimize`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.notices import notices
from stepkit.step.gradients import add_gradients, build_optimizer
from stepkit.step.replicas import replica_count, sum_over_replicas
from stepkit.step.terms import Mean, sum_and_weight
from stepkit.step.updates import Update, distinct

AddedLosses = list[tuple[keras.Layer, tf.Tensor]]


class _Part(NamedTuple):
    loss: tf.Tensor  # This replica's part of it: the parts of all replicas add up to the loss.
    variables: list[Any]
    name: str | None = None  # Of the user's loss. The models' own terms have none.


class Objective:
    """Make it and add to it under the tape, after the forward pass."""

    def __init__(self, updates: list[Update]) -> None:
        self.optimizer = updates[0].optimizer
        self.variables = distinct(each for update in updates for each in update.variables())
        self._updates = [update for update in updates if update.variables()]
        self._layers = {id(layer) for update in updates for layer in update.layers()}
        self._parts: list[_Part] = []
        possible = distinct(each for update in updates for each in update.thawable_variables())
        build_optimizer(self.optimizer, self.variables, possible)

    def owns(self, layer: keras.Layer) -> bool:
        """Whether the layer is in an updated model, or is itself updated through its variables."""
        its_variables = set(map(id, layer.trainable_variables))
        return id(layer) in self._layers or set() < its_variables <= set(map(id, self.variables))

    def add_losses(self, losses: Mapping[str, list[Any]], added: AddedLosses, rows: Any) -> None:
        own_terms = [Mean(tf.reduce_sum(term)) for layer, term in added if self.owns(layer)]
        for update in self._updates:
            name, variables = update.loss_name, update.variables()
            terms = losses[name]
            if len(variables) == len(self.variables):  # One backward pass then serves both.
                terms, own_terms = terms + own_terms, []
            self._add(_Part(_global_mean(name, terms, rows), variables, name))
        if own_terms:
            self._add(_Part(_global_mean("add_loss", own_terms, rows), self.variables))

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
            self._add(_Part(tf.add_n(_in_one_dtype(penalties)) / replica_count(), variables))

    def gradients(self, tape: tf.GradientTape) -> list[Any]:
        totals = dict.fromkeys(map(id, self.variables))
        for part in self._parts:
            gradients = tape.gradient(part.loss, part.variables)
            if part.name is not None and all(gradient is None for gradient in gradients):
                raise StepkitError(
                    f"The loss '{part.name}' has no gradient for anything that it is to train. Call the model "
                    "inside forward, and look for stop_gradient, argmax, NumPy or the wrong model in updates."
                )
            for variable, gradient in zip(part.variables, gradients, strict=True):
                totals[id(variable)] = add_gradients(totals[id(variable)], gradient)
        return list(totals.values())

    def _add(self, part: _Part) -> None:
        self._parts.append(part._replace(loss=self.optimizer.scale_loss(part.loss)))


def warn_of_unclaimed(added: AddedLosses, objectives: list[Objective], tape: tf.GradientTape) -> None:
    """Names each `add_loss` term that would have changed an update, had its layer been listed."""
    variables = [variable for objective in objectives for variable in objective.variables]
    for layer, term in added:
        if not variables or any(objective.owns(layer) for objective in objectives):
            continue
        if any(gradient is not None for gradient in tape.gradient(term, variables)):
            notices.warning(
                f"The layer '{layer.name}' adds a loss that minimize leaves out, since it is in none of the "
                "models that this call updates. To count it, list the layer with what is to be trained."
            )


def _global_mean(name: str, terms: list[Any], rows: Any) -> tf.Tensor:
    numbers = _in_one_dtype([number for term in terms for number in sum_and_weight(name, term, rows)])
    sums, weights = numbers[::2], sum_over_replicas(numbers[1::2])
    return tf.add_n([tf.math.divide_no_nan(total, weight) for total, weight in zip(sums, weights, strict=True)])


def _in_one_dtype(numbers: list[tf.Tensor]) -> list[tf.Tensor]:
    dtype = tf.float64 if any(number.dtype == tf.float64 for number in numbers) else tf.float32
    return [tf.cast(number, dtype) for number in numbers]
