"""`stepkit train RECIPE`: trains or continues a run, and turns its status into an exit code."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from stepkit.base.errors import StepkitError, listing
from stepkit.base.options import Options
from stepkit.base.recipe_files import find_recipe, import_recipe, shipped_recipes
from stepkit.base.typed.clashes import explain_clashes
from stepkit.base.typed.fields import field_names
from stepkit.base.typed.limits import check_path_length
from stepkit.cli import exits
from stepkit.cli.flags import TRAIN_FLAGS, parse_flags
from stepkit.cli.restarting import Restart
from stepkit.cli.startup import import_tensorflow
from stepkit.sweeps.running.tether import follow_the_sweep

_CODES = {
    "finished": exits.DONE,
    "stopped": exits.DONE,
    "paused": exits.PAUSED,
    "interrupted": exits.INTERRUPTED,
}
_DESCRIPTION = "Train a recipe, or continue its run."


def main(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0].startswith("-"):
        what = f"RECIPE is a Python file or a shipped recipe: {listing(shipped_recipes())}."
        if {"-h", "--help"} & set(arguments):
            description = f"{_DESCRIPTION} {what} Name one to see its own flags too."
            parse_flags(["--help"], Options(), None, prog="stepkit train RECIPE", description=description)
        raise StepkitError(f"Name the recipe first: stepkit train RECIPE [FLAGS]. {what}")
    check_path_length("RECIPE", arguments[0])
    source = find_recipe(arguments[0])
    exits.pause_on_signals()
    exits.leave_on_second_ctrl_c()
    restart = Restart()
    follow_the_sweep(exits.PAUSED)
    import_tensorflow()
    from stepkit.training.threads.choice import WorthARestart
    from stepkit.training.train import train_with

    recipe = import_recipe(source)
    explain_clashes(TRAIN_FLAGS, field_names(recipe.config))
    defaults = dataclasses.replace(recipe.options, run_dir=recipe.options.run_dir or Path("runs", source.stem))
    changes, config = parse_flags(
        arguments[1:], defaults, recipe.config, prog=f"stepkit train {arguments[0]}", description=_DESCRIPTION
    )
    recipe = dataclasses.replace(recipe, config=config, options=defaults)
    try:
        return _CODES[train_with(recipe, changes, source, can_restart=restart.is_safe).status]
    except WorthARestart:
        restart.now()
