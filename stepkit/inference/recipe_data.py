"""A recipe's data for `eval` and `predict`, whose flags may name other images than those of the run."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from os.path import isdir
from typing import Any

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger
from stepkit.base.recipe import Recipe, make_part
from stepkit.data.images.inspection import Inspection, replaced_names, with_inspection
from stepkit.data.images.loader import query_of
from stepkit.data.images.reading import read_images
from stepkit.data.sources.own_rows import OwnRows


def recipe_data(recipe: Recipe, part: str, config: Any, *, needs_labels: bool) -> tuple[Any, list[str]]:
    """The recipe's `data` or `eval_data` under `config`, and the names of its files if it is a folder of images.

    Unless it `needs_labels`, `data` stands in where there is no `eval_data`.
    """
    part = "data" if recipe.eval_data is None and not needs_labels else part

    def make(config: Any) -> Any:
        return make_part(dataclasses.replace(recipe, config=config), part)

    trained_on, data = getattr(recipe.config, "data", None), getattr(config, "data", None)
    replaced = replaced_names(recipe.config, config)
    inspection = Inspection(None if data == trained_on else str(trained_on), needs_labels, replaced=replaced)
    try:
        source = make(with_inspection(config, inspection))
    except StepkitError as error:
        # What is refused for training, such as a folder with no classes, may do for a look.
        if (query := query_of(error)) is None or not _returns_images_as_they_are(make, recipe.config):
            raise
        source = read_images(query, inspection)
    if source is False and part == "eval_data":
        if needs_labels:
            raise StepkitError("Under this config the recipe has no eval_data. For samples, use: stepkit sample")
        return recipe_data(recipe, "data", config, needs_labels=False)
    if inspection.names is None:
        source = _read_again(source, inspection)
    if inspection.names is None and inspection.trained_on and isdir(str(data)):  # noqa: PTH112 (Path's may raise.)
        logger.warning(
            f"If the recipe reads {data} with stepkit.images, it does so as for training: some images may be held "
            "out, and the classes count in sorted order. Hand config.data to stepkit.images unchanged."
        )
    return source, inspection.names or []


def _read_again(source: Any, inspection: Inspection) -> Any:
    """For a name that did not come straight from the config, as in `Path(config.data)`."""
    if (query := query_of(source)) is not None:
        return read_images(query, inspection)
    if isinstance(source, OwnRows):
        return dataclasses.replace(source, batches=_read_again(source.batches, inspection))
    return source


def _returns_images_as_they_are(make: Callable[[Any], Any], trained_config: Any) -> bool:
    """Otherwise images that are read in the recipe's place would miss what it does to them."""
    with suppress(StepkitError):
        return query_of(make(trained_config)) is not None
    return False
