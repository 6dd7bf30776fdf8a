"""A step whose architecture is no longer that of the run in its folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from stepkit.compat.in_keras import keras_internals
from stepkit.driver.job import Job
from stepkit.driver.progress import from_saved
from stepkit.driver.startup.restoring import AnyRestore
from stepkit.driver.step_runner import RunnerState, StepRunner
from stepkit.optimize.slots import offered_to
from stepkit.step.state.inventory import backing, snapshot
from stepkit.step.state.walk import is_users
from stepkit.store.restoring.matching import Misfit
from stepkit.store.restoring.restore import Restore


def later_code(job: Job) -> list[Any]:
    """The user's hooks and callbacks, which may change the step between epochs."""
    callbacks = getattr(job.parts.listener, "callbacks", ())
    lambdas = (vars(each) for each in callbacks if isinstance(each, keras.callbacks.LambdaCallback))
    return [
        *job.parts.hooks,
        *(each for each in callbacks if is_users(each.__class__)),
        *(value for each in lambdas for name, value in each.items() if name.lstrip("_").startswith("on_")),
    ]


@contextmanager
def fitting_its_run(job: Job, runner: StepRunner, restore: AnyRestore, *, epoch_has_begun: bool) -> Iterator[None]:
    """Around a restore. If it is that of the run's own checkpoint, a new start is one more way out."""
    if not (isinstance(restore, Restore) and restore.continues_run):
        yield
        return
    undo = snapshot(runner.inventory)
    try:
        yield
        is_same_stage = epoch_has_begun or not (runner.record.start_epoch or later_code(job))
        was_traced = from_saved(RunnerState, restore.checkpoint.progress).plan != "eager"
        if restore.needs_same_parts and is_same_stage and was_traced:
            _refuse_new_weights(runner, restore)
    except Misfit as error:
        undo()
        raise Misfit(
            f"The step has changed since its run was saved. {error} Or start over: pass --fresh, which moves the old "
            "run aside, or another --run-dir."
        ) from None


def _refuse_new_weights(runner: StepRunner, restore: Restore) -> None:
    """A restore lets a model gain weights as it is built. But the same code would have built them before the save."""
    inventory, saved = runner.inventory, restore.checkpoint
    trained = {
        id(backing(each))
        for one in inventory.optimizers.values()
        for each in offered_to(one) or keras_internals.trained_variables(one)
    }
    trained -= {id(each) for key, each in inventory.variables.items() if key in saved.values}
    for key, variable in inventory.variables.items():
        if id(variable) in trained and key.owner.kind == "models" and "/_self_" not in f"/{key.path}":
            raise Misfit(
                f"The step has {key}, but {restore.where} does not. Build it as it was saved, or pass --allow-changes "
                "to let the new weights start fresh."
            )
