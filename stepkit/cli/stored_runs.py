"""What `eval`, `predict` and `export` share: a run's step, loaded, and its data."""

import argparse
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepkit.base.options import Options
from stepkit.base.recipe import make_part
from stepkit.cli.flags import parse_flags
from stepkit.cli.startup import import_tensorflow

if TYPE_CHECKING:
    from stepkit.tools.load import Loaded


def parser_for(command: str, description: str, *, with_data: bool) -> argparse.ArgumentParser:
    epilog = "The flags of the recipe's config, such as --data, choose other data." if with_data else None
    parser = argparse.ArgumentParser(f"stepkit {command}", description=description, epilog=epilog, allow_abbrev=False)
    parser.add_argument("run", type=Path, metavar="RUN", help="the folder of a run or of a checkpoint")
    parser.add_argument("--which", choices=["last", "best"], default="last", help="checkpoint (default: last)")
    parser.add_argument("--best", dest="which", action="store_const", const="best", help="short for --which best")
    if with_data:
        parser.add_argument("--steps", type=int, help="batches to take (default: as in the run's evaluation)")
        parser.add_argument("--devices", default="auto", help="as for train")
    return parser


@contextmanager
def opened(asked: argparse.Namespace) -> Iterator["Loaded"]:
    """Whatever is said meanwhile goes to stderr, which leaves stdout to the result."""
    options = Options(devices=getattr(asked, "devices", "cpu"))
    import_tensorflow()
    from stepkit.report.reporter import reporting
    from stepkit.step import devices
    from stepkit.tools.load import load_with_recipe

    with redirect_stdout(sys.stderr), reporting((), debugging=False, is_chief=True):
        with devices.start(options.devices, threads=None).scope():
            loaded = load_with_recipe(asked.run, asked.which)
        yield loaded


def data_of(loaded: "Loaded", part: str, flags: Sequence[str], *, needs_labels: bool) -> tuple[Any, list[str]]:
    """The recipe's data under those flags, and the names of its files if it is a folder of images."""
    import keras

    from stepkit.data.images.loader import Inspection, inspecting

    recipe = loaded.recipe
    _, config = parse_flags(flags, None, recipe.config, prog="stepkit train RECIPE", description="")
    trained_on = getattr(recipe.config, "data", None)
    inspection = Inspection(None if getattr(config, "data", None) == trained_on else str(trained_on), needs_labels)
    keras.utils.set_random_seed(loaded.seed)
    with inspecting(inspection):
        return make_part(dataclasses.replace(recipe, config=config), part), inspection.names
