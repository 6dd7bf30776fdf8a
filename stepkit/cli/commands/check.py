"""`stepkit check RECIPE`: looks for faults in a recipe before a long run, and prints what it finds."""

import contextlib
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from stepkit.base.options import override
from stepkit.base.recipe_files import find_recipe, import_recipe
from stepkit.cli import exits
from stepkit.cli.config_file import field_names
from stepkit.cli.flags import TRAIN_FLAGS, parse_flags
from stepkit.cli.parsing import RecipeName, Switch, first_operand, parse_command
from stepkit.cli.startup import import_tensorflow
from stepkit.report import text

_PROG = "stepkit check"
_STYLES = {"ok": "green", "warning": "yellow", "fault": "bold red", "skipped": "dim"}
_INDENT = 9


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
    changes, config = parse_flags(others, recipe.options, recipe.config, prog=_PROG, description="")
    from stepkit.checking.verdict import check
    from stepkit.children.setting import Setting
    from stepkit.store.config import as_json

    threads = override(recipe.options, **changes).threads
    with Console(stderr=True).status("starting", refresh_per_second=4) as status:
        results = check(Setting(source, {**changes, "threads": threads}, as_json(config)), status.update)
    is_sound = all(each["status"] != "fault" for each in results)
    if asked.json:
        print(json.dumps({"recipe": asked.recipe, "ok": is_sound, "checks": results}, indent=2))
    else:
        _print(results)
    return exits.DONE if is_sound else exits.FAILED


def _print(results: list[dict[str, Any]]) -> None:
    console = Console(highlight=False)
    for result in results:
        label = f"{result['status']:<{_INDENT}}"
        console.print(Text.assemble((label, _STYLES[result["status"]]), result["title"]), soft_wrap=True)
        for finding in result["findings"]:
            is_lesser = finding["severity"] != result["status"]
            message = ("Warning: " if is_lesser else "") + text.printable(finding["message"])
            if console.is_terminal:
                console.print(Padding.indent(Text(message), _INDENT + 2))
            else:
                print(" " * (_INDENT + 2) + message)
    severities = [finding["severity"] for result in results for finding in result["findings"]]
    counts = [text.counted(severities.count(each), each) for each in ("fault", "warning") if each in severities]
    console.print(f"Found {' and '.join(counts)}." if counts else "Found nothing wrong.")
