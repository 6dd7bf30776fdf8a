"""Trains a recipe."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stepkit.base.errors import StepkitError, kind_of
from stepkit.base.options import override
from stepkit.base.recipe import Recipe
from stepkit.driver.running import open_job, run_job
from stepkit.driver.startup.start import start
from stepkit.report.run import Run
from stepkit.training.resolving import resolve, with_trackers
from stepkit.training.threads.choice import ThreadChoice


def train(recipe: Recipe, **options: Any) -> Run:
    """Trains the recipe's step, or continues the run in `run_dir`.

    Args:
        recipe: The step, its data and the defaults of its options.
        **options: Any field of `Options`, such as `epochs`, `run_dir` or `devices`. They override `recipe.options`.
            With no `run_dir`, nothing is written.

    Returns:
        The `Run`: the trained step, its folder, how it ended, and a row of metrics for each epoch.

    Raises:
        StepkitError: If an option, the step or the data is wrong, or the run in `run_dir` does not fit them.
        RunFailed: If the run cannot go on, as when the disk is full. `Diverged` if the weights are not finite.

    Example:
        >>> import keras, numpy as np, stepkit
        >>> def make_model():
        ...     model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        ...     model.compile("sgd", "mse")
        ...     return model
        >>> x = np.ones([8, 1], "float32")
        >>> recipe = stepkit.Recipe(make_model, stepkit.Arrays((x, 2 * x), batch_size=4))
        >>> run = stepkit.train(recipe, epochs=2)
        >>> run.status, len(run.history)
        ('finished', 2)
    """
    if not isinstance(recipe, Recipe):
        raise StepkitError(f"train was given {kind_of(recipe)}. Give it a stepkit.Recipe(step=..., data=...).")
    return train_with(recipe, options, source=None)


def train_with(
    recipe: Recipe, changes: dict[str, Any], source: Path | None, *, can_restart: Callable[[], bool] = lambda: False
) -> Run:
    """If it `can_restart` in a new process, it may raise `WorthARestart` before its first step."""
    options = override(recipe.options, **changes)
    threads = ThreadChoice(dataclasses.replace(recipe, options=options), source, can_restart=can_restart)
    parts = with_trackers(resolve(recipe, source), options)
    with open_job(parts, options, keep_is_given="keep" in changes, threads=threads.choose) as job:
        started = start(job)
        return run_job(job, threads.review(started))
