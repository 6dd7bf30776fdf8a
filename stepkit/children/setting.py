"""A recipe and its flags, in a form that a child process can be handed."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepkit.base.options import override
from stepkit.base.recipe import Recipe
from stepkit.base.recipe_files import import_recipe
from stepkit.children.parcel import Parcel
from stepkit.store.config import with_recorded


@dataclass(frozen=True)
class RecipeFile:
    path: Path
    config: Any = None  # As JSON, since its class is the recipe's own.

    def load(self, changes: dict[str, Any]) -> Recipe:
        recipe = import_recipe(self.path)
        config, options = with_recorded(recipe.config, self.config), override(recipe.options, **changes)
        return dataclasses.replace(recipe, config=config, options=options)


@dataclass(frozen=True)
class Setting:
    source: RecipeFile | Parcel
    options: dict[str, Any]
    batch_size: int | None = None  # In place of the config's.

    def recipe(self) -> Recipe:
        """Loaded anew. It has no loggers or callbacks, since what a tool runs is not one of the user's runs."""
        recipe = self.source.load(self.options)
        if self.batch_size is not None:
            recipe = dataclasses.replace(recipe, config=dataclasses.replace(recipe.config, batch_size=self.batch_size))
        return dataclasses.replace(recipe, loggers=(), callbacks=())
