"""Resolves a recipe into the few things that the driver needs."""

import dataclasses
import functools
from pathlib import Path

from stepkit.base.events import Listener
from stepkit.base.options import Options
from stepkit.base.recipe import Parts, Recipe, make_part
from stepkit.data.sources.nothing import NoData
from stepkit.report.trackers.trackers import trackers_for
from stepkit.training.callbacks import KerasCallbacks


def resolve(recipe: Recipe, source: Path | None = None) -> Parts:
    return Parts(
        make_step=functools.partial(make_part, recipe, "step"),
        make_data=NoData if recipe.data is None else functools.partial(make_part, recipe, "data"),
        make_eval_data=None if recipe.eval_data is None else functools.partial(make_part, recipe, "eval_data"),
        hooks=recipe.hooks,
        loggers=recipe.loggers,
        listener=KerasCallbacks(recipe.callbacks) if recipe.callbacks else Listener(),
        config=recipe.config,
        source=source,
    )


def with_trackers(parts: Parts, options: Options) -> Parts:
    """Only for one of the user's runs, so that no tool or trial is ever tracked."""
    return dataclasses.replace(parts, loggers=(*trackers_for(options.log), *parts.loggers))
