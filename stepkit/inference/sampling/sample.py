"""`stepkit.sample`."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from stepkit.base.errors import StepkitError, kind_of, listing, suggestion
from stepkit.base.recipe import Recipe
from stepkit.base.typed.fields import field_names
from stepkit.base.typed.limits import check_path
from stepkit.inference.load import load_with_recipe
from stepkit.inference.outputs import paths_in
from stepkit.inference.sampling.draw import Draw, drawing
from stepkit.inference.sampling.files import write_samples
from stepkit.inference.sampling.request import Request
from stepkit.inference.sampling.sources import Inputs
from stepkit.inference.sampling.stored import inputs_of
from stepkit.report.run import Run


def sample(
    step: Any,
    count: int | None = None,
    *,
    seed: int | None = None,
    out: str | os.PathLike[str] | None = None,
    data: Any = None,
    draw_with: Literal["predict", "samples"] | None = None,
    pixel_range: tuple[float, float] | None = None,
    which: Literal["last", "best"] = "last",
    recipe: Recipe | str | os.PathLike[str] | None = None,
    config: Mapping[str, Any] | None = None,
) -> dict[str, np.ndarray]:
    """Draws new samples from a step. It uses the averaged weights of `use_ema`, and leaves the step as it was.

    It calls the step's `predict` or `samples`, whichever draws, until there are enough rows. The first 100 of 200 are
    the same 100.

    Args:
        step: A step, a `Run`, or the folder or URL of a stored run.
        count: How many. Default: 64, or all of a `samples()` that returns the same each time.
        seed: Of the draws. Default: the run's seed.
        out: Where to write them, in place of returning them: a folder, which gets a PNG for each picture and
            `samples.npz` for all else, or an `.npz`, `.npy` or `.csv` file.
        data: Batches for a `predict` that reads them, such as labels. They are repeated as needed. Default for a
            stored run: its recipe's.
        draw_with: `predict` or `samples`, for a step that has both.
        pixel_range: The values of black and white in `out`. Default: (0, 1), (-1, 1) or (0, 255), as they suggest.
        which: For a stored run: its `last` or its `best` checkpoint.
        recipe: For a stored run: other code than its own, as for `load`.
        config: For a stored run: new values for fields of its config, as in `{"label": 3}`.

    Returns:
        NumPy arrays of `count` rows, with the names and the values that the step gave them. A bare tensor is named
        `samples`. With `out`, an empty dict, so that the count is not limited by memory.

    Raises:
        StepkitError: The step draws nothing, an argument is out of range, the run cannot be loaded with this recipe
            or config, or a file of someone else's is in the way.

    Example:
        >>> class Scatter(Line):
        ...     def predict(self, batch):
        ...         x = self.rng.normal([tf.shape(batch[0])[0], 1])
        ...         return {"x": x, "y": self.model(x)}
        >>> step = stepkit.train(stepkit.Recipe(Scatter, data)).step
        >>> stepkit.sample(step, 100, seed=1)["y"].shape
        (100, 1)
    """
    request, inputs, paths = Request(count, seed, draw_with, pixel_range), None, []
    if out is not None:
        _check_out(out)
    if isinstance(step, str | os.PathLike):
        loaded = load_with_recipe(os.fspath(step), which, recipe, lambda own: _changed(own, config))
        step, inputs, paths = loaded.step, inputs_of(loaded), paths_in(loaded.recipe.config) + paths_in(loaded.config)
    elif which != "last" or recipe is not None or config is not None:
        raise StepkitError("which, recipe and config say how to build a step. Give the folder of the run with them.")
    if data is not None:
        inputs = Inputs(lambda: data, lambda: True, are_given=True)
        request = dataclasses.replace(request, draw_with=draw_with or "predict")
    with drawing(step.step if isinstance(step, Run) else step, request, inputs) as draw:
        if out is None:
            return _joined(draw)
        write_samples(draw, os.fspath(out), pixel_range, paths)
    return {}


def _check_out(out: Any) -> None:
    if not isinstance(out, str | os.PathLike):
        raise StepkitError(f"out is {kind_of(out)}. Give the path of a folder or a file.")
    check_path("out", out)


def _changed(config: Any, changes: Any) -> Any:
    if changes is None:
        return config
    if not isinstance(changes, Mapping):
        raise StepkitError(f"config is {kind_of(changes)}. Give a dict of the fields to change, as in {{'label': 3}}.")
    known = list(map(str, config)) if isinstance(config, Mapping) else field_names(config)
    for name in (name for name in changes if name not in known):
        hint = suggestion(str(name), known) or f" It has: {listing(known)}."
        raise StepkitError(f"The recipe's config has no field '{name}'.{hint}")
    if not changes:
        return config
    return dataclasses.replace(config, **changes) if field_names(config) else {**config, **changes}


def _joined(draw: Draw) -> dict[str, np.ndarray]:
    """Filled in place, so that the rows are in memory only once."""
    try:
        arrays = {
            name: np.empty([draw.count, *rows.shape[1:]], object if rows.dtype.kind in "US" else rows.dtype)
            for name, rows in draw.source.trial.items()
        }
    except MemoryError:
        raise StepkitError(f"{draw.count:,} samples do not fit in memory. Pass out= to write them.") from None
    for first, name, rows in draw.blocks():
        arrays[name][first : first + len(rows)] = rows
    return {name: np.array(each.tolist()) if each.dtype == object else each for name, each in arrays.items()}
