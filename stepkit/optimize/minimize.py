"""`minimize`: one forward pass, the gradient of each loss over the global batch, then every update."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, Literal, TypeVar

import tensorflow as tf

from stepkit.compat.functions import inlined, unconverted
from stepkit.distribute.empty_batches import taking_empty_batches
from stepkit.distribute.replicas import row_count, sum_over_replicas
from stepkit.optimize.applying import apply_summed
from stepkit.optimize.gradients import without_repeated_rows
from stepkit.optimize.micro_batches.looping import run_in_pieces
from stepkit.optimize.micro_batches.splitting import piece_count
from stepkit.optimize.passes import Passes
from stepkit.optimize.updates import parse_updates

Outputs = TypeVar("Outputs", bound=Mapping[str, Any])


@unconverted
def minimize(
    forward: Callable[[Any], Outputs],
    batch: Any,
    updates: Mapping[str, tuple[Any, Any]],
    *,
    micro_batches: int | Literal["auto"] = 1,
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
            With "auto", a run finds the fewest that fit by trial, and keeps that number when it is resumed.

    Returns:
        The dict that `forward` gave, joined over the pieces. Return it from `train` to log its values.

    Raises:
        StepkitError: `forward` returns no dict or lacks a loss, a loss is a bare scalar, an entry of `updates` is no
            such pair, or `micro_batches` is neither "auto" nor a whole number above 0.

    Example:
        >>> weight, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0)
        >>> def forward(x):
        ...     return {"loss": weight * x}  # One value an example.
        >>> outputs = stepkit.minimize(forward, tf.constant([1.0, 2.0, 3.0]), {"loss": (weight, optimizer)})
        >>> float(weight)
        -2.0
    """
    parsed, count = parse_updates(updates), piece_count(batch, micro_batches)
    if count == 1:
        passes = Passes(inlined(forward), parsed)
        outputs = passes.run(batch)
    else:
        passes = Passes(inlined(forward), parsed, sum_over_replicas(tf.cast(row_count(batch), tf.float32)))
        # The graph cannot tell that a piece of unknown size is not empty.
        with nullcontext() if isinstance(row_count(batch), int) else taking_empty_batches(syncs_batch_norm=False):
            outputs = run_in_pieces(passes, batch, count)
    summed = sum_over_replicas([objective.gradients() for objective in passes.objectives])
    for objective, gradients in zip(passes.objectives, summed, strict=True):
        merged = list(map(without_repeated_rows, gradients, objective.variables))
        apply_summed(objective.optimizer, merged, objective.variables)
    return outputs
