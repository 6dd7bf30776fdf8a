"""Which code a stored run is loaded with, and what to say where that code or its config is not the run's."""

import fnmatch
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf

from stepkit.base.errors import StepkitError, kind_of, listing
from stepkit.base.log import logger
from stepkit.base.recipe import Recipe
from stepkit.base.recipe_files import import_named_recipe, import_recipe
from stepkit.driver.startup.changes import source_digest
from stepkit.step.state.inventory import Inventory
from stepkit.store.checkpoint import Checkpoint
from stepkit.store.config import as_json, differences
from stepkit.store.folder import RECIPE_COPY
from stepkit.store.metadata import is_run, read_metadata
from stepkit.store.places.place import Place, lasting_copy, names_in

_ADVICE_FOR_TRAINING = re.compile(r"--(restore|fresh|allow-changes|run-dir)")


def stored_recipe(run_dir: Place, digest: str | None, asked: str | Path) -> Recipe:
    """The code that wrote the checkpoint. The original comes first, since it can find the files beside it."""
    recorded = read_metadata(run_dir)["recipe"] if is_run(run_dir) else None
    copy = run_dir / RECIPE_COPY
    if recorded is None or not copy.is_file():
        raise StepkitError(
            f"{asked} holds no recipe file, as when it was started from Python. Pass recipe= to load, or "
            "--recipe FILE to a command, for a file that ends with: recipe = stepkit.Recipe(...)"
        )
    original = Path(recorded["path"])
    older = (run_dir / name for name in names_in(run_dir) if fnmatch.fnmatch(name, "recipe.old*.py"))
    versions = (lasting_copy(each) for each in (original, copy, *older) if each.is_file())
    source = next((each for each in versions if source_digest(each) == digest), None) or lasting_copy(copy)
    if original.is_file() and source_digest(original) != source_digest(source):
        logger.warning(
            f"{original} has changed since this checkpoint was written, and the run's stored copy is used. "
            f"For the new code, pass --recipe {original}, or recipe= in Python."
        )
    return import_recipe(source, original.parent)


def given_recipe(recipe: Any) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str | os.PathLike):
        raise StepkitError(f"recipe is {kind_of(recipe)}. Give a stepkit.Recipe, or the path of a recipe's file.")
    return import_named_recipe(os.fspath(recipe))


def changes_between(before: Any, now: Any) -> list[str]:
    return list(differences(as_json(before), as_json(now), wording="changed from {} to {}"))


@contextmanager
def explaining_misfit(run: str | Path, changes: list[str], *, is_new_code: bool) -> Iterator[None]:
    """A restore words its fixes for `train`, and Keras does not know that a flag has changed a shape."""
    try:
        yield
    except (StepkitError, ValueError, tf.errors.InvalidArgumentError) as error:
        sentences = re.split(r"(?<=\.) (?=[A-Z])", str(error))
        cause = [each for each in sentences if not _ADVICE_FOR_TRAINING.search(each)]
        is_of_a_restore = isinstance(error, StepkitError) and len(cause) < len(sentences)
        is_of_a_shape = bool(changes) and not isinstance(error, StepkitError)
        if not (is_of_a_shape or (is_of_a_restore and (changes or is_new_code))):
            raise
        what = " and ".join(changes) or "this recipe"
        said = " ".join(re.sub(r"\x1b\[\d+m", "", " ".join(cause)).split())[-600:].rstrip(".")
        raise StepkitError(
            f"{run} cannot be loaded with {what}: {said}. The saved weights need the models as they were trained, "
            f"so {'leave out' if changes else 'undo'} what changes those, or train a new run."
        ) from error


def warn_of_unsaved(inventory: Inventory, checkpoint: Checkpoint, added: set[str], where: str) -> None:
    """A model that is built on its first call may have gained layers, which a restore takes for a later epoch's."""
    weights = {
        str(key)
        for key, variable in inventory.variables.items()
        if key.owner.kind == "models" and key.owner.name not in added
        if variable.trainable and key not in checkpoint.values
    }
    if unsaved := [*sorted(added), *sorted(weights)[:3]]:
        logger.warning(f"{where} holds nothing for {listing(unsaved)}, so the step has that as it was built.")
