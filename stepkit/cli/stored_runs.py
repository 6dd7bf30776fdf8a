"""What `eval`, `predict`, `sample` and `export` share: a run's step, loaded, and its data."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tyro.conf import DisallowNone, Positional, arg

from stepkit.base.options import Options
from stepkit.base.recipe import Recipe
from stepkit.base.recipe_files import import_named_recipe, import_recipe
from stepkit.base.typed.clashes import explain_own_flag
from stepkit.base.typed.fields import field_names
from stepkit.cli.flags import parse_flags
from stepkit.cli.parsing import (
    Flags,
    Switch,
    first_operand,
    flag_names,
    parse_command,
    parse_with_tyro,
    spellings_beside,
)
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
    # build the step from this file or shipped recipe, and not from the run's own code
    recipe: Annotated[DisallowNone[str | None], arg(metavar="FILE", help_behavior_hint="")] = None


@dataclass(frozen=True)
class _RecipeFlag:
    recipe: DisallowNone[str | None] = None


@dataclass(frozen=True, kw_only=True)
class DataFlags(RunFlags):
    # batches to take (default: as in the run's evaluation)
    steps: Annotated[DisallowNone[int | None], arg(help_behavior_hint="")] = None
    # as for train
    devices: str = "auto"


def parse_for_run(
    kind: type[Flags], arguments: Sequence[str], *, prog: str, never_yielded: Collection[str] = ()
) -> tuple[Flags, list[str]]:
    """The command's own flags, and the arguments that are left for the config of the run that they name."""
    run = place_of(first_operand(kind, arguments, prog=prog))
    fields = _clashing_fields(run, flag_names(kind), arguments, prog)
    for name in (name for name in never_yielded if name in fields):
        explain_own_flag(name)
    return parse_command(kind, arguments, [name for name in fields if name not in never_yielded], prog=prog)


def _clashing_fields(run: Place, flags: list[str], arguments: Sequence[str], prog: str) -> list[str]:
    """The recipe is imported only if the run's record shows a clash, since devices should be started before it."""
    folder = run if is_run(run) else run_holding(run)
    metadata = glance_at(folder)
    if not (isinstance(recorded := metadata.get("config"), dict) and recorded.keys() & flags):
        return []
    given, _ = parse_with_tyro(spellings_beside(_RecipeFlag, recorded), arguments, prog=prog, add_help=False)
    if given.recipe is not None:
        return _fields_of(lambda: import_named_recipe(given.recipe))
    if not metadata.get("recipe"):
        return []
    original = Path(metadata["recipe"]["path"])
    source = next((lasting_copy(each) for each in (original, folder / RECIPE_COPY) if each.is_file()), None)
    return [] if source is None else _fields_of(lambda: import_recipe(source, original.parent))


def _fields_of(imported: Callable[[], Recipe]) -> list[str]:
    import_tensorflow()
    with redirect_stdout(sys.stderr):
        return field_names(imported().config)  # A dict's keys are no flags.


@contextmanager
def opened(asked: RunFlags, flags: Sequence[str] = (), *, only_marked: bool = False) -> Iterator["Loaded"]:
    """The step is built with the config's `flags`, or the marked among them. What is said meanwhile goes to stderr."""
    options = Options(devices=getattr(asked, "devices", "cpu"))
    import_tensorflow()
    from stepkit.distribute import devices
    from stepkit.inference.load import load_with_recipe
    from stepkit.inference.step_fields import with_marked_fields
    from stepkit.report.reporter import reporting

    def reconfigure(config: Any) -> Any:
        changed = _with_flags(config, flags, flag_names(type(asked))) if flags else config
        return with_marked_fields(config, changed) if only_marked else changed

    with redirect_stdout(sys.stderr), reporting((), debugging=False, is_chief=True):
        with devices.start(options.devices, threads=None).scope():
            loaded = load_with_recipe(asked.run, "best" if asked.best else asked.which, asked.recipe, reconfigure)
        yield loaded


def data_of(loaded: "Loaded", part: str, flags: Sequence[str], *, needs_labels: bool) -> tuple[Any, list[str]]:
    """The recipe's data under those flags, and the names of its files if it is a folder of images."""
    from stepkit.compat.global_rng import set_random_seed
    from stepkit.inference.recipe_data import recipe_data
    from stepkit.inference.step_fields import warn_of_idle_fields

    config = config_with(loaded, flags)
    warn_of_idle_fields(loaded.recipe, loaded.config, config)
    set_random_seed(loaded.seed)
    return recipe_data(loaded.recipe, part, config, needs_labels=needs_labels)


def config_with(loaded: "Loaded", flags: Sequence[str]) -> Any:
    return _with_flags(loaded.recipe.config, flags)


def _with_flags(config: Any, flags: Sequence[str], own: Sequence[str] = ()) -> Any:
    return parse_flags(flags, None, config, prog="stepkit train RECIPE", description="", own=own)[1]
