"""A recipe and its flags, in a form that a child process can be handed."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepkit.base.options import override
from stepkit.base.recipe import Recipe
from stepkit.base.recipe_files import import_recipe
from stepkit.store.config import with_recorded


@dataclass(frozen=True)
class Setting:
    source: Path
    options: dict[str, Any]
    config: Any  # As JSON, since its class is the recipe's own.

    def recipe(self) -> Recipe:
        """Imported anew. It has no loggers or callbacks, since what a tool runs is not one of the user's runs."""
        recipe = import_recipe(self.source)
        config, options = with_recorded(recipe.config, self.config), override(recipe.options, **self.options)
        return dataclasses.replace(recipe, config=config, options=options, loggers=(), callbacks=())
