"""`stepkit sweep RECIPE`: trains a recipe under many values of its flags, and ranks the runs."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO, cast

from rich.console import Console
from tyro.conf import DisallowNone, arg

from stepkit.base.errors import StepkitError, shown
from stepkit.base.options import Options, override
from stepkit.base.quiet import gpu_expected
from stepkit.base.recipe import Recipe
from stepkit.base.recipe_files import find_recipe, import_recipe
from stepkit.base.typed.clashes import flag_of
from stepkit.base.typed.fields import field_names
from stepkit.base.typed.spellings import did_you_mean
from stepkit.cli import exits
from stepkit.cli.flags import TRAIN_FLAGS, parse_flags
from stepkit.cli.parsing import RecipeName, Switch, first_operand, flag_names, parse_command, refuse_unknown
from stepkit.cli.startup import import_tensorflow
from stepkit.report.displays.display import Unfailing
from stepkit.sweeps.space.axes import MAX_TRIALS, Axis, axes_of, groups_of

if TYPE_CHECKING:
    from stepkit.sweeps.space.space import Space

_PROG = "stepkit sweep"
_CODES = {"finished": exits.DONE, "failed": exits.FAILED, "paused": exits.PAUSED, "interrupted": exits.INTERRUPTED}
_MOST_JOBS = 1024

_Count = Annotated[DisallowNone[int | None], arg(help_behavior_hint="")]


@dataclass(frozen=True)
class Flags:
    """Train a recipe under many values of its flags, and rank the runs. The same command continues a sweep.

    It takes the flags of train, each with one value or several, and trains every combination.
    A search also takes ranges, such as 0..0.5, 1..8 and log:1e-5..1e-2.
    """

    # a Python file, or a shipped recipe
    recipe: RecipeName
    # trials to run at once (default: one for each GPU, or else 1)
    jobs: _Count = None
    # search with Optuna, until this many settings are tried in all
    trials: _Count = None
    # let a search end the trials that lag behind
    prune: bool = True
    # print JSON instead of a table
    json: Switch = False


def main(arguments: Sequence[str]) -> int:
    source = find_recipe(first_operand(Flags, arguments, prog=_PROG))
    exits.pause_on_signals()
    # The trials get these as they are now, whatever the recipe does on import.
    cwd, environment, has_a_driver = Path.cwd(), dict(os.environ), gpu_expected()
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # The GPUs are for the trials.
    with redirect_stdout(sys.stderr):  # What the recipe prints must not spoil the JSON.
        import_tensorflow()
        recipe = import_recipe(source)
    fields = field_names(recipe.config)
    asked, others = parse_command(Flags, arguments, fields, prog=_PROG, also=TRAIN_FLAGS)
    _check(asked)
    from stepkit.report.reporter import reporting
    from stepkit.sweeps.running.process import TrainCommand
    from stepkit.sweeps.running.slots import Slots, gpus_in, leaves_the_choice
    from stepkit.sweeps.sweep import Sweep

    with redirect_stdout(sys.stderr), reporting((), debugging=False, is_chief=True):
        space = _space(recipe, arguments, others, asked)
        wants_gpus = leaves_the_choice(space.example.options) and "options.devices" not in space.varying
        gpus = gpus_in(environment, has_a_driver=has_a_driver) if wants_gpus else []
        slots = Slots(asked.jobs or len(gpus) or 1, gpus, environment)
        command = TrainCommand(asked.recipe, fields, cwd)
        report = Sweep(space, command, cwd / source, _folder(space, source), slots, asked.trials, asked.prune).run()
    print(json.dumps(report, indent=2)) if asked.json else report.print_to(_console())
    return _CODES[report["status"]]


def _check(asked: Flags) -> None:
    for name, most in (("jobs", _MOST_JOBS), ("trials", MAX_TRIALS)):
        if (count := getattr(asked, name)) is not None and not 1 <= count <= most:
            raise StepkitError(f"{name} is {shown(count)}. Give a whole number from 1 to {most:,}.")
    if asked.trials is not None:
        from stepkit.sweeps.search.study import import_optuna

        import_optuna()


def _space(recipe: Recipe, arguments: Sequence[str], others: Sequence[str], asked: Flags) -> "Space":
    from stepkit.sweeps.space.space import Space

    def parse(words: Sequence[str]) -> tuple[Any, Options]:
        prog = f"stepkit train {asked.recipe}"
        changes, config = parse_flags(words, recipe.options, recipe.config, prog=prog, description="")
        return config, override(recipe.options, **changes)

    parse_flags([], None, recipe.config, prog=_PROG, description="")  # It explains a config that makes no flags.
    _refuse_stray_words(arguments, others, asked.recipe, recipe.config)
    axes = axes_of(others, recipe.config, is_search=asked.trials is not None)
    _refuse_misspelt_own_flags(axes, field_names(recipe.config))
    return Space(axes, parse)


def _refuse_stray_words(arguments: Sequence[str], others: Sequence[str], recipe: str, config: Any) -> None:
    """The 4 of `--lr 1 2 --jobs 2 4` is among the `others`, where it would pass for a learning rate."""
    flags = list(arguments)
    flags.remove(recipe)
    for flag, words in groups_of(flags, config):
        most = int(flag.endswith(("jobs", "trials")))
        if words[most:] and all(each.partition("=")[0] != flag for each in others):
            raise StepkitError(f"{flag} takes {'one value' if most else 'no value'}, so remove {shown(words[most])}.")


def _refuse_misspelt_own_flags(axes: Sequence[Axis], fields: list[str]) -> None:
    """The parser of `train` could not suggest them."""
    own = [flag_of(name, fields) for name in flag_names(Flags)] + ["--no-prune"]
    known = [*own, *map(flag_of, fields), *(flag_of(name, fields) for name in TRAIN_FLAGS)]
    for axis in (each for each in axes if each.field.key.startswith("flag.")):
        if any(repr(flag) in did_you_mean(axis.flag, known) for flag in own):
            refuse_unknown([axis.flag], known, _PROG)


def _folder(space: "Space", source: Path) -> str:
    """Unless a flag names it, it stands beside the folder that `train` would use."""
    run_dir = space.example.options.run_dir
    if run_dir is not None and any(axis.field.key == "options.run_dir" for axis in space.axes):
        return str(run_dir)
    return f"{str(run_dir or Path('runs', source.stem)).rstrip('/')}-sweep"


def _console() -> Console:
    """A terminal that was closed has paused the sweep, and must not change its exit code."""
    return Console(file=cast(TextIO, Unfailing(sys.stdout)), highlight=False)
