"""What `eval`, `predict` and `export` share: a run's step, loaded, and its data."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tyro.conf import DisallowNone, Positional, arg

from stepkit.base.options import Options
from stepkit.base.recipe_files import import_recipe
from stepkit.cli.config_file import field_names
from stepkit.cli.flags import parse_flags
from stepkit.cli.parsing import Flags, Switch, first_operand, flag_names, parse_command
from stepkit.cli.startup import import_tensorflow
from stepkit.store.folder import RECIPE_COPY
from stepkit.store.metadata import glance_at, is_run, run_holding
from stepkit.store.places.place import Place, lasting_copy, place_of

if TYPE_CHECKING:
    from stepkit.inference.load import Loaded


@dataclass(frozen=True, kw_only=True)
class RunFlags:
    # the folder or URL of a run or of a checkpoint
    run: Annotated[Positional[str], arg(metavar="RUN")]
    # checkpoint
    which: Literal["last", "best"] = "last"
    # short for --which best
    best: Switch = False


@dataclass(frozen=True, kw_only=True)
class DataFlags(RunFlags):
    # batches to take (default: as in the run's evaluation)
    steps: Annotated[DisallowNone[int | None], arg(help_behavior_hint="")] = None
    # as for train
    devices: str = "auto"


def parse_for_run(kind: type[Flags], arguments: Sequence[str], *, prog: str) -> tuple[Flags, list[str]]:
    """The command's own flags, and the arguments that are left for the config of the run that they name."""
    run = place_of(first_operand(kind, arguments, prog=prog))
    return parse_command(kind, arguments, _clashing_fields(run, flag_names(kind)), prog=prog)


def _clashing_fields(run: Place, flags: list[str]) -> list[str]:
    """The recipe is imported only if the run's record shows a clash, since devices should be started before it."""
    folder = run if is_run(run) else run_holding(run)
    metadata = glance_at(folder)
    if not (metadata.get("recipe") and isinstance(metadata.get("config"), dict) and metadata["config"].keys() & flags):
        return []
    original = Path(metadata["recipe"]["path"])
    for source in (lasting_copy(each) for each in (original, folder / RECIPE_COPY) if each.is_file()):
        import_tensorflow()
        with redirect_stdout(sys.stderr):
            return field_names(import_recipe(source, original.parent).config)  # A dict's keys are no flags.
    return []


@contextmanager
def opened(asked: RunFlags) -> Iterator["Loaded"]:
    """Whatever is said meanwhile goes to stderr, which leaves stdout to the result."""
    options = Options(devices=asked.devices if isinstance(asked, DataFlags) else "cpu")
    import_tensorflow()
    from stepkit.distribute import devices
    from stepkit.inference.load import load_with_recipe
    from stepkit.report.reporter import reporting

    with redirect_stdout(sys.stderr), reporting((), debugging=False, is_chief=True):
        with devices.start(options.devices, threads=None).scope():
            loaded = load_with_recipe(asked.run, "best" if asked.best else asked.which)
        yield loaded


def data_of(loaded: "Loaded", part: str, flags: Sequence[str], *, needs_labels: bool) -> tuple[Any, list[str]]:
    """The recipe's data under those flags, and the names of its files if it is a folder of images."""
    from stepkit.compat.global_rng import set_random_seed
    from stepkit.inference.recipe_data import recipe_data

    config = config_with(loaded, flags)
    set_random_seed(loaded.seed)
    return recipe_data(loaded.recipe, part, config, needs_labels=needs_labels)


def config_with(loaded: "Loaded", flags: Sequence[str]) -> Any:
    return parse_flags(flags, None, loaded.recipe.config, prog="stepkit train RECIPE", description="")[1]
