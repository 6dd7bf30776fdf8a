"""Rebuilds the step of a stored run from its recipe and a checkpoint, without its data."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import tensorflow as tf

from stepkit.base.errors import StepkitError, shown
from stepkit.base.recipe import Parts, Recipe
from stepkit.base.selection import parse_selection
from stepkit.compat.numerics import computing_with
from stepkit.data.specs import blank_batch, decode_spec
from stepkit.data.stream import Stream
from stepkit.driver.progress import Progress, from_saved
from stepkit.driver.startup.building import BuildSettings, build_step
from stepkit.driver.startup.restoring import build_and_restore, python_side_in
from stepkit.driver.step_runner import RunnerState, StepRunner
from stepkit.inference.other_code import (
    changes_between,
    explaining_misfit,
    given_recipe,
    stored_recipe,
    warn_of_unsaved,
)
from stepkit.metrics.extractors import loading_on_first_use
from stepkit.plans.tracing.task import Setup
from stepkit.step.state.averaging import assign_averages
from stepkit.step.state.inventory import Inventory
from stepkit.store.checkpoint import Checkpoint
from stepkit.store.config import with_recorded
from stepkit.store.manager import CheckpointManager, find_checkpoint, read_whole
from stepkit.store.metadata import glance_at, run_holding
from stepkit.store.places.place import Place, place_of
from stepkit.store.restoring.matching import check_same_parts, names
from stepkit.store.restoring.restore import Restore
from stepkit.training.resolving import resolve


@dataclasses.dataclass(frozen=True)
class Loaded:
    runner: StepRunner
    recipe: Recipe  # With the checkpoint's config.
    config: Any  # What the step was built with.
    seed: int
    iteration: int
    eval_steps: int | None

    @property
    def step(self) -> Any:
        return self.runner.record.step


def load(
    run: str | Path,
    which: Literal["last", "best"] = "last",
    *,
    recipe: Recipe | str | os.PathLike[str] | None = None,
    averaged: bool = False,
) -> Any:
    """The step of a stored run, with all its state. It needs no data.

    It builds in the current strategy's scope, and leaves the global seeds alone.

    Args:
        run: The folder or URL of a run, or of one checkpoint.
        which: `last`, or `best` for a run that was trained with the option `best`.
        recipe: A `Recipe`, or the file of one, to build the step from: for code that is newer than the run, or for a
            run that was started from Python. Without it the run's own recipe is imported, which runs its code.
            Either way the config is the checkpoint's.
        averaged: Whether the models get the averaged weights of optimizers with `use_ema`, in place of the raw ones.

    Returns:
        The step, ready for `evaluate` and `predict`, or for calling its models.

    Raises:
        StepkitError: There is no such checkpoint or it cannot be read, no recipe is at hand, or the step that the
            recipe builds does not fit the checkpoint.

    Example:
        >>> recipe = stepkit.Recipe(Line, data)
        >>> run = stepkit.train(recipe, steps=3, run_dir="runs/line")
        >>> int(stepkit.load("runs/line", recipe=recipe).iteration)
        3
    """
    loaded = load_with_recipe(run, which, recipe)
    if averaged:
        assign_averages(loaded.runner.inventory)
    return loaded.step


def load_with_recipe(
    run: str | Path,
    which: str,
    recipe: Recipe | str | os.PathLike[str] | None = None,
    reconfigure: Callable[[Any], Any] = lambda config: config,
) -> Loaded:
    """The step is built with what `reconfigure` makes of the checkpoint's config."""
    where, checkpoint = _choose(place_of(run), which)
    progress, settings = from_saved(Progress, checkpoint.progress), from_saved(BuildSettings, checkpoint.progress)
    run_dir, is_new_code = run_holding(where), recipe is not None
    with computing_with(settings.precision), loading_on_first_use():
        recipe = stored_recipe(run_dir, settings.recipe_sha256, run) if recipe is None else given_recipe(recipe)
        recipe = dataclasses.replace(recipe, config=with_recorded(recipe.config, settings.config))
        config = reconfigure(recipe.config)
        changes = [] if config is recipe.config else changes_between(recipe.config, config)
        parts = resolve(dataclasses.replace(recipe, config=config))
        runner = _runner(parts, settings, from_saved(RunnerState, checkpoint.progress))
        with explaining_misfit(run, changes, is_new_code=is_new_code):
            _restore(runner, checkpoint, str(where), may_differ=is_new_code or bool(changes))
    options = glance_at(run_dir).get("options", {})
    return Loaded(runner, recipe, config, settings.seed, progress.iteration, options.get("eval_steps"))


def _restore(runner: StepRunner, checkpoint: Checkpoint, where: str, *, may_differ: bool) -> None:
    progress, inventory = from_saved(Progress, checkpoint.progress), runner.inventory
    added = names(inventory.owners - checkpoint.owners) if may_differ else set()
    everything = parse_selection("all")
    restore = Restore(checkpoint, inventory, everything, where=where, continues_run=True, needs_same_parts=not added)
    epoch = max(1, progress.epochs + (progress.epoch_steps > 0))
    runner.builds_evaluation = lambda: _lacks_some_of(checkpoint, inventory)  # It may need an extractor.
    build_and_restore(runner, restore, python_side_in(checkpoint), epoch, epoch_has_begun=True)
    if may_differ:
        check_same_parts(inventory.owners & checkpoint.owners, checkpoint.owners, where)
        warn_of_unsaved(inventory, checkpoint, added, where)


def _lacks_some_of(checkpoint: Checkpoint, inventory: Inventory) -> bool:
    values = {key for key in checkpoint.values if key.owner.kind != "optimizers"}
    parts = values | checkpoint.tables.keys()
    return not (checkpoint.owners <= inventory.owners and parts <= inventory.parts().keys())


def _choose(path: Place, which: str) -> tuple[Place, Checkpoint]:
    if which not in ("last", "best"):
        raise StepkitError(
            f"which is {shown(which)}. Give 'last' or 'best', or the folder of one checkpoint as the run."
        )
    where, checkpoint = find_checkpoint(path)
    if which == "last":
        return where, checkpoint
    if (iteration := checkpoint.progress["best_iteration"]) is None:
        raise StepkitError(f"{path} has no best checkpoint. Train with best set, as in min:val_loss, or load 'last'.")
    best = CheckpointManager(where.parent).folder_of(iteration)
    if not best.exists():
        raise StepkitError(f"The best checkpoint, {best}, is no longer there. Load 'last', or another by its folder.")
    return best, checkpoint if best == where else read_whole(best)


def _runner(parts: Parts, settings: BuildSettings, state: RunnerState) -> StepRunner:
    record = build_step(parts.make_step, tf.distribute.get_strategy(), settings, state.plan)
    setup = Setup(Inventory(record), tf.distribute.get_strategy(), settings.seed, syncs_batch_norm=False)
    specs = {task: list(map(decode_spec, known)) for task, known in state.specs.items()}
    # The graph plan only traces from the specs. The eager plan runs a step on zeros, and undoes it.
    data = {task: Stream([blank_batch(known[0])], settings.seed, for_training=True) for task, known in specs.items()}
    runner = StepRunner(
        setup,
        "eager" if state.plan == "eager" else "graph",
        data["train"],
        data.get("evaluate") if record.evaluate else None,
    )
    runner.rebuilt_in = state.rebuilt_in
    for plan in runner.plans:
        plan.specs.known = specs[plan.task.name]
    return runner
