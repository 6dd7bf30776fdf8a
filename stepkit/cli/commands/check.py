"""`stepkit check RECIPE`: looks for faults in a recipe before a long run, and prints what it finds."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console

from stepkit.base.recipe_files import find_recipe, import_recipe
from stepkit.base.typed.fields import field_names
from stepkit.cli import exits
from stepkit.cli.flags import TRAIN_FLAGS, parse_flags
from stepkit.cli.parsing import RecipeName, Switch, first_operand, flag_names, parse_command
from stepkit.cli.startup import import_tensorflow

_PROG = "stepkit check"


@dataclass(frozen=True)
class Flags:
    """Look for silent faults in a recipe's step, on the CPU. Its other flags work as for train."""

    # a Python file, or a shipped recipe
    recipe: RecipeName
    # print JSON instead of lines
    json: Switch = False


def main(arguments: Sequence[str]) -> int:
    source = find_recipe(first_operand(Flags, arguments, prog=_PROG))
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # A GPU may be busy with a run.
    with contextlib.redirect_stdout(sys.stderr):  # What the recipe prints must not spoil the JSON.
        import_tensorflow()
        recipe = import_recipe(source)
    asked, others = parse_command(Flags, arguments, field_names(recipe.config), prog=_PROG, also=TRAIN_FLAGS)
    changes, config = parse_flags(
        others, recipe.options, recipe.config, prog=_PROG, description="", own=flag_names(Flags)
    )
    from stepkit.checking.check import check_request
    from stepkit.children.request import Request

    report = check_request(Request(asked.recipe, dataclasses.replace(recipe, config=config), changes, source))
    print(json.dumps(report, indent=2)) if asked.json else report.print_to(Console())
    return exits.DONE if report["ok"] else exits.FAILED
