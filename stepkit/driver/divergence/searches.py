"""The two ways in which a run diverges, and how a replay finds the start of each."""

import functools
from typing import Any, NamedTuple

import tensorflow as tf

from stepkit.compat.in_keras.nested_optimizers import updating_optimizers
from stepkit.driver.divergence.anchor import CannotReplay
from stepkit.driver.divergence.causes import Inquest
from stepkit.driver.divergence.replay import STRAYS, Replay
from stepkit.driver.step_runner import StepRunner
from stepkit.optimize.loss_scale import SKIP_LIMIT, LossScale, scaling_of
from stepkit.optimize.monitoring.health import first_not_finite
from stepkit.step.state.inventory import Inventory, Key, backing


class Finding(NamedTuple):
    step: int | None
    words: str


def in_weights(runner: StepRunner, replay: Replay) -> Finding:
    """The first step that leaves a weight not finite, or a gradient that is being accumulated for one."""
    first_bad = functools.partial(first_not_finite, runner.health.weights() | _accumulators(runner.inventory))
    if (moment := replay.first(lambda: first_bad() is not None)) is None:
        return Finding(None, "It was so before the epoch's first step: start_epoch or a callback assigned that.")
    spoilt = first_bad()
    inquest = Inquest(runner, lambda: first_bad() is not None, counts_skipped=False)
    words = inquest.finding(moment, replay.require_time)
    return Finding(moment.step, words or f"it leaves {spoilt} not finite, though not each time that it is run.")


def in_skipped_updates(runner: StepRunner, replay: Replay) -> Finding:
    """The first of the updates skipped in a row that no loss scale would have saved. Other overflows are normal."""
    name = runner.health.first_stalled()
    optimizer = next(each for key, each in runner.inventory.optimizers.items() if key.owner.name == name)
    skips: Any = scaling_of(optimizer)
    scale = skips.scale if isinstance(skips, LossScale) else optimizer.dynamic_scale

    def in_the_streak(earlier: int) -> bool:
        return bool(skips.in_a_row.numpy() > 0 and skips.skipped.numpy() - skips.in_a_row.numpy() >= earlier)

    def with_no_scale() -> None:
        replay.require_time()
        scale.assign(1.0)
        skips.in_a_row.assign(0)

    replay.first(lambda: bool(skips.in_a_row.numpy() >= SKIP_LIMIT))
    earlier = int(skips.skipped.numpy()) - SKIP_LIMIT
    # Where the streak is older than the replay, its first step there has to do.
    start = replay.first(functools.partial(in_the_streak, earlier)) or replay.next_step()
    inquest = Inquest(runner, lambda: bool(skips.in_a_row.numpy() > 0), counts_skipped=True)
    for moment in replay.onwards(start):
        if words := inquest.finding(moment, with_no_scale):
            return Finding(moment.step, words)
    raise CannotReplay(f"this time a lower loss scale was enough; {STRAYS}")


def _accumulators(inventory: Inventory) -> dict[Key, tf.Variable]:
    optimizers = (each for outer in inventory.optimizers.values() for each in updating_optimizers(outer))
    slots = {id(backing(slot)) for each in optimizers for slot in each.variables if "gradient_accumulator" in slot.name}
    return {key: variable for key, variable in inventory.variables.items() if id(variable) in slots}
