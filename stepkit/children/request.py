"""What `check` or `bench` is asked to look at, by a command or from Python."""

import dataclasses
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf

from stepkit.base.errors import StepkitError, kind_of, listing
from stepkit.base.options import OPTION_NAMES, override
from stepkit.base.recipe import Recipe
from stepkit.base.recipe_files import find_recipe, import_recipe
from stepkit.base.typed.fields import field_names
from stepkit.base.typed.spellings import did_you_mean
from stepkit.children.parcel import Parcel, pack
from stepkit.children.setting import RecipeFile
from stepkit.distribute import devices
from stepkit.store.config import as_json


@dataclass(frozen=True)
class Request:
    name: str
    recipe: Recipe  # With the config that was asked for.
    options: dict[str, Any]  # Those that replace the recipe's.
    file: Path | None = None

    @property
    def fields(self) -> list[str]:
        return field_names(self.recipe.config)

    @contextmanager
    def source(self, **unused: Any) -> Iterator[RecipeFile | Parcel]:
        """What a child loads the recipe from. `unused` replaces parts that it need not be sent."""
        if self.file is not None:
            yield RecipeFile(self.file.absolute(), as_json(self.recipe.config))
            return
        options = dataclasses.replace(self.recipe.options, devices=named_devices(self.recipe.options.devices))
        recipe = dataclasses.replace(self.recipe, options=options, loggers=(), callbacks=(), **unused)
        with tempfile.TemporaryDirectory(prefix="stepkit-recipe-") as folder:
            yield pack(recipe, Path(folder, "recipe.pickle"))


def request_for(tool: str, recipe: Any, keywords: dict[str, Any]) -> Request:
    """A keyword sets the option of that name, or else the config's field."""
    request = _as_given(tool, recipe)
    for name in keywords.keys() - {*OPTION_NAMES, *request.fields}:
        known = [*OPTION_NAMES, *request.fields]
        hint = did_you_mean(name, known) or f" There are: {listing(known)}."
        raise StepkitError(f"There is no option, and no field of the config, named '{name}'.{hint}")
    options = {name: value for name, value in keywords.items() if name in OPTION_NAMES}
    override(request.recipe.options, **options)  # Refuses a wrong value.
    config = request.recipe.config
    if fields := {name: value for name, value in keywords.items() if name not in options}:
        config = dataclasses.replace(config, **fields)
    return dataclasses.replace(request, recipe=dataclasses.replace(request.recipe, config=config), options=options)


def named_devices(given: Any) -> Any:
    """A strategy belongs to its process, so a child makes its own on the same devices."""
    return devices.describe(given) if isinstance(given, tf.distribute.Strategy) else given


def _as_given(tool: str, recipe: Any) -> Request:
    if isinstance(recipe, Recipe):
        return Request(getattr(recipe.step, "__name__", type(recipe.step).__name__), recipe, {})
    if not isinstance(recipe, str | os.PathLike):
        raise StepkitError(
            f"{tool} was given {kind_of(recipe)}. Give it a stepkit.Recipe(step=..., data=...), the path of a "
            "recipe's file, or the name of a shipped recipe."
        )
    file = find_recipe(os.fspath(recipe))
    return Request(os.fspath(recipe), import_recipe(file), {}, file)
