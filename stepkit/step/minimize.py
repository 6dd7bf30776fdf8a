"""`minimize`: one forward pass, the gradient of each loss over the global batch, then every update."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import tensorflow as tf

from stepkit.base.errors import StepkitError, kind_of, listing, suggestion
from stepkit.base.notices import notices
from stepkit.step import upstream
from stepkit.step.functions import inlined
from stepkit.step.gradients import apply_gradients
from stepkit.step.objective import Objective, warn_of_unclaimed
from stepkit.step.replicas import row_count
from stepkit.step.terms import is_bare_scalar, terms_of
from stepkit.step.updates import Update, distinct, parse_updates

Outputs = TypeVar("Outputs", bound=Mapping[str, Any])


@tf.autograph.experimental.do_not_convert
def minimize(forward: Callable[[Any], Outputs], batch: Any, updates: Mapping[str, tuple[Any, Any]]) -> Outputs:
    """Calls `forward(batch)` once under a tape, applies `updates`, and returns what `forward` gave.

    `forward` returns a dict of per-example values. `updates` maps some of its keys to `(what, optimizer)`,
    where `what` is a model, a variable or a list of them. All gradients are taken before any is applied.
    A loss is a `[batch, ...]` tensor, a `Weighted`, a `Mean`, or a list of those, which are added. The
    updated models' regularisers and `add_loss` terms are added for you.
    """
    parsed = parse_updates(updates)
    with tf.GradientTape(persistent=True) as tape:
        with upstream.collecting_added_losses() as added:
            outputs = inlined(forward)(batch)
        losses = {update.loss_name: _loss_terms(outputs, update.loss_name) for update in parsed}
        active = [update for update in parsed if update.variables()]  # The rest are frozen for now.
        objectives = [
            Objective([update for update in parsed if update.optimizer is optimizer])
            for optimizer in distinct(update.optimizer for update in active)
        ]
        penalised: set[int] = set()
        for objective in objectives:
            objective.add_losses(losses, added, row_count(batch))
            objective.add_penalties(penalised)
    warn_of_unclaimed(added, objectives, tape)
    _warn_of_overlooked(parsed)
    gradients = [objective.gradients(tape) for objective in objectives]
    for objective, its_gradients in zip(objectives, gradients, strict=True):
        apply_gradients(objective.optimizer, its_gradients, objective.variables)
    return outputs


def _warn_of_overlooked(updates: list[Update]) -> None:
    listed = {id(target) for update in updates for target in update.targets}
    for update in updates:
        for name, variable in update.overlooked_variables().items():
            if id(variable) not in listed and variable.dtype.is_floating:
                notices.warning(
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
