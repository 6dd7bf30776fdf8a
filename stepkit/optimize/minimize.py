"""`minimize`: one forward pass, the gradient of each loss over the global batch, then every update."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, TypeVar

import keras
import tensorflow as tf

from stepkit.base.errors import StepkitError, kind_of, listing, suggestion
from stepkit.base.log import logger
from stepkit.compat import patches
from stepkit.compat.functions import inlined, unconverted
from stepkit.distribute.empty_batches import taking_empty_batches
from stepkit.distribute.replicas import row_count, sum_over_replicas
from stepkit.optimize.applying import apply_summed
from stepkit.optimize.gradients import without_repeated_rows
from stepkit.optimize.micro_batches import joined, pieces_of
from stepkit.optimize.objective import Objective, Piece, warn_of_unclaimed
from stepkit.optimize.updates import Update, distinct, parse_updates
from stepkit.step.logs.terms import is_bare_scalar, terms_of

Outputs = TypeVar("Outputs", bound=Mapping[str, Any])


@unconverted
def minimize(
    forward: Callable[[Any], Outputs], batch: Any, updates: Mapping[str, tuple[Any, Any]], *, micro_batches: int = 1
) -> Outputs:
    """Runs one forward pass under a tape, and updates each model by its loss. Call it inside a step's `train`.

    The update is the same on one device and on many. All gradients are taken before any is applied; for alternating
    updates, call it twice. The updated models' regularisers and `add_loss` terms are added for you.

    Args:
        forward: Called as `forward(batch)`, and returns a dict of losses and other values. A loss is a `[batch, ...]`
            tensor, which is averaged over the global batch, a `Weighted`, a `Mean`, or a list of those to be added.
        batch: This replica's share of the batch, as `train` got it.
        updates: Maps the name of each loss to `(what, optimizer)`. `what` is a model, a variable or a list of them.
        micro_batches: Calls `forward` on this many pieces of the batch in turn, for one update in less memory.

    Returns:
        The dict that `forward` gave, joined over the pieces. Return it from `train` to log its values.

    Raises:
        StepkitError: `forward` returns no dict or lacks a loss, a loss is a bare scalar, an entry of `updates` is no
            such pair, or `micro_batches` is no whole number above 0.

    Example:
        >>> weight, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0)
        >>> def forward(x):
        ...     return {"loss": weight * x}  # One value an example.
        >>> outputs = stepkit.minimize(forward, tf.constant([1.0, 2.0, 3.0]), {"loss": (weight, optimizer)})
        >>> float(weight)
        -2.0
    """
    passes = _Passes(inlined(forward), parse_updates(updates))
    pieces = pieces_of(batch, micro_batches)
    if len(pieces) == 1:
        outputs = passes.run(batch, whole_rows=None)
    else:
        whole_rows = sum_over_replicas(tf.cast(row_count(batch), tf.float32))
        # The graph cannot tell that a piece of unknown size is not empty.
        with nullcontext() if isinstance(row_count(batch), int) else taking_empty_batches(syncs_batch_norm=False):
            outputs = joined([passes.run(piece, whole_rows) for piece in pieces], list(map(row_count, pieces)))
    summed = sum_over_replicas([objective.gradients() for objective in passes.objectives])
    for objective, gradients in zip(passes.objectives, summed, strict=True):
        apply_summed(objective.optimizer, list(map(without_repeated_rows, gradients)), objective.variables)
    return outputs


class _Passes:
    """Forward and backward passes, whose gradients add up in one objective for each optimizer."""

    def __init__(self, forward: Callable[[Any], Any], updates: list[Update]) -> None:
        self.objectives: list[Objective] = []
        self._forward = forward
        self._updates = updates
        self._penalised: set[int] = set()
        self._earlier: list[tf.Tensor] = []

    def run(self, batch: Any, whole_rows: Any) -> Any:
        # Or the graph would run all passes at once, and hold all their activations.
        with tf.control_dependencies(self._earlier):
            with tf.GradientTape(persistent=True) as tape:
                with patches.collecting_added_losses() as added:
                    outputs = self._forward(batch)
                losses = {update.loss_name: _loss_terms(outputs, update.loss_name) for update in self._updates}
                self.objectives = self.objectives or _objectives(self._updates)  # The models are built by now.
                for objective in self.objectives:
                    objective.add_losses(losses, added, Piece(row_count(batch), whole_rows))
                    objective.add_penalties(self._penalised)
            warn_of_unclaimed(added, self.objectives, tape)
            self._earlier = [tensor for objective in self.objectives for tensor in objective.backward(tape)]
        return outputs


def _objectives(updates: list[Update]) -> list[Objective]:
    _warn_of_overlooked(updates)
    computers = [keras.config.dtype_policy(), *(layer for update in updates for layer in update.layers())]
    in_float16 = any(each.compute_dtype == "float16" for each in computers)
    return [
        Objective([update for update in updates if update.optimizer is optimizer], in_float16=in_float16)
        for optimizer in distinct(update.optimizer for update in updates if update.variables())  # The rest are frozen.
    ]


def _warn_of_overlooked(updates: list[Update]) -> None:
    listed = {id(target) for update in updates for target in update.targets}
    for update in updates:
        for name, variable in update.overlooked_variables().items():
            if id(variable) not in listed and variable.dtype.is_floating:
                logger.warning(
                    f"{name} is a tf.Variable, which Keras leaves out of a model's weights, so it is not trained. "
                    "Make it with add_weight, or list it beside the model, or give it trainable=False."
                )


def _loss_terms(outputs: Any, name: str) -> list[Any]:
    if not isinstance(outputs, Mapping):
        raise StepkitError(f"forward returned {kind_of(outputs)}. Return a dict, as in {{'{name}': per_example}}.")
    if name not in outputs:
        names = [str(key) for key in outputs]
        raise StepkitError(
            f"updates names the loss '{name}', but forward returned: {listing(names)}.{suggestion(name, names)}"
        )
    terms = terms_of(outputs[name])
    if not terms:
        raise StepkitError(f"The loss '{name}' is an empty list. Give it at least one term.")
    if any(is_bare_scalar(name, term) for term in terms):
        raise StepkitError(
            f"The loss '{name}' is a bare scalar, and nobody can tell whether it was already divided by the "
            "batch size or the number of devices. Return one value an example (for a Keras loss: "
            "reduction=None), or wrap a mean over this batch in stepkit.Mean(...)."
        )
    return terms
