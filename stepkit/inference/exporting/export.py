"""`stepkit.export`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from stepkit.base.errors import StepkitError, kind_of
from stepkit.base.recipe import Recipe
from stepkit.base.typed.limits import check_path
from stepkit.inference.exporting.request import Request, format_named, model_names
from stepkit.inference.exporting.writing import require_exporter, write_models
from stepkit.inference.load import load_with_recipe
from stepkit.inference.outputs import paths_in
from stepkit.report.run import Run
from stepkit.store.places.place import Place, place_of


def export(
    step: Any,
    out: str | os.PathLike[str],
    *,
    format: Literal["keras", "saved_model", "tflite", "onnx"] = "keras",
    models: str | Sequence[str] | None = None,
    raw: bool = False,
    which: Literal["last", "best"] = "last",
    recipe: Recipe | str | os.PathLike[str] | None = None,
) -> dict[str, Path | str]:
    """Writes a step's models as files that need no stepkit, and leaves the step as it was.

    A `tflite` or `onnx` file is run first, and is written only if its outputs are those of the Keras model.

    Args:
        step: A step, a `Run`, a compiled Keras model, or the folder or URL of a stored run.
        out: A folder or URL, which gets a file for each model, named after it.
        format: `keras`, `saved_model`, `tflite` or `onnx`. The last two need the extra of that name.
        models: The name of the model to write, or several names. Default: all.
        raw: Whether to write the weights as the optimizer left them, and not the averages of `use_ema`.
        which: For a stored run: its `last` or its `best` checkpoint.
        recipe: For a stored run: other code than its own, as for `load`.

    Returns:
        The path of each model's file, or its URL, by the model's name.

    Raises:
        StepkitError: A format or a model has no such name, an extra is missing, the run cannot be loaded, or a file of
            someone else's is in the way; nothing is written then. Or a model cannot be exported, which is raised once
            the others are written.

    Example:
        >>> run = stepkit.train(stepkit.Recipe(Line, data), epochs=5)
        >>> files = stepkit.export(run, "exported")
        >>> round(float(keras.saving.load_model(files["model"])(np.ones((1, 1)))[0, 0]))
        3
    """
    request, inputs = Request(_folder(out), format_named(format, "format"), model_names(models, "models"), raw), []
    require_exporter(request.format)
    if isinstance(step, str | os.PathLike):
        loaded = load_with_recipe(os.fspath(step), which, recipe)
        step, inputs = loaded.step, paths_in(loaded.recipe.config)
    elif which != "last" or recipe is not None:
        raise StepkitError("which and recipe say how to build a step. Give the folder of the run with them.")
    elif step is None or isinstance(step, type | Recipe):
        raise StepkitError("step is no trained step. Give run.step, a compiled model, or the folder of a run.")
    written = write_models(step.step if isinstance(step, Run) else step, request, inputs)
    return {each.name: each.path if isinstance(each.path, Path) else str(each.path) for each in written}


def _folder(out: Any) -> Place:
    if not isinstance(out, str | os.PathLike):
        raise StepkitError(f"out is {kind_of(out)}. Give the path of a folder.")
    check_path("out", out)
    return place_of(out)
