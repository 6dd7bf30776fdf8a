"""The flags of `eval` and `predict` choose data. Only a field that the recipe marks reaches the step too."""

import dataclasses
from typing import Any

from stepkit.base.log import logger
from stepkit.base.recipe import Recipe
from stepkit.mistakes.mentions import names_used_by
from stepkit.store.config import as_json

_MARK = "reaches_step"


def with_marked_fields(config: Any, changed: Any) -> Any:
    """`config` itself, if none of them has changed."""
    marked = {each.name: getattr(changed, each.name) for each in _changed(config, changed) if each.metadata.get(_MARK)}
    return dataclasses.replace(config, **marked) if marked else config


def warn_of_idle_fields(recipe: Recipe, of_the_step: Any, of_the_data: Any) -> None:
    read = names_used_by([recipe.data, recipe.eval_data])
    for name in (each.name for each in _changed(of_the_step, of_the_data) if each.name not in read):
        logger.warning(
            f"--{name.replace('_', '-')} does not reach the step, which keeps the run's value, and the recipe's data "
            f"does not seem to read it. If the step should see it, declare it as field(metadata={{'{_MARK}': True}}) "
            "and pass --recipe FILE, or use: stepkit sample"
        )


def _changed(before: Any, now: Any) -> list[dataclasses.Field[Any]]:
    fields = dataclasses.fields(before) if dataclasses.is_dataclass(before) and now is not before else ()
    given = (each for each in fields if each.init)
    return [each for each in given if as_json(getattr(before, each.name)) != as_json(getattr(now, each.name))]
