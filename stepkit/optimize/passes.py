"""Forward and backward passes, whose gradients add up in one objective for each optimizer."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras
import tensorflow as tf

from stepkit.base.errors import StepkitError, kind_of, listing, suggestion
from stepkit.base.log import logger
from stepkit.compat import patches
from stepkit.distribute.replicas import noting_meetings, row_count
from stepkit.optimize.gradients import Gradients, tensors_in
from stepkit.optimize.objective import Objective, Piece, warn_of_unclaimed
from stepkit.optimize.tape import tape_for
from stepkit.optimize.updates import Update, distinct
from stepkit.step.logs.terms import is_bare_scalar, terms_of


class Passes:
    """`whole_rows` is the size of the global batch, if each pass is over a micro-batch."""

    def __init__(self, forward: Callable[[Any], Any], updates: list[Update], whole_rows: Any = None) -> None:
        self.objectives: list[Objective] = []
        self.meets_other_replicas = False  # Within a pass, as synced BatchNorm does.
        self._forward = forward
        self._updates = updates
        self._whole_rows = whole_rows
        self._penalised: set[int] = set()

    def run(self, batch: Any) -> Any:
        with self.after_the_earlier():
            with tape_for(self._updates) as tape:
                with patches.collecting_added_losses() as added, noting_meetings(self._note_meeting):
                    outputs = self._forward(batch)
                losses = {update.loss_name: _loss_terms(outputs, update.loss_name) for update in self._updates}
                self.objectives = self.objectives or _objectives(self._updates)  # The models are built by now.
                for objective in self.objectives:
                    objective.add_losses(losses, added, Piece(row_count(batch), self._whole_rows))
                    objective.add_penalties(self._penalised)
            warn_of_unclaimed(added, self.objectives, tape)
            with noting_meetings(self._note_meeting):
                for objective in self.objectives:
                    objective.backward(tape)
        return outputs

    def after_the_earlier(self) -> AbstractContextManager[None]:
        """Or the graph would run all passes at once, and hold all their activations."""
        return tf.control_dependencies(tensors_in(self.totals()))

    def totals(self) -> Gradients:
        """All that has added up so far."""
        return [total for objective in self.objectives for total in objective.totals()]

    def set_totals(self, totals: Gradients) -> None:
        remaining = iter(totals)
        for objective in self.objectives:
            objective.set_totals(remaining)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Around passes in another graph, whose tensors are of no use in this one."""
        before = self.objectives
        self.objectives = [objective.copy() for objective in before]
        try:
            yield
        finally:
            self.objectives = before

    def _note_meeting(self) -> None:
        self.meets_other_replicas = True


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
