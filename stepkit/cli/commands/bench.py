"""`stepkit bench RECIPE`: times a recipe under each combination of the settings that the flags give."""

import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from tyro.conf import UseAppendAction, arg
from tyro.constructors import PrimitiveConstructorSpec

from stepkit.base.errors import StepkitError
from stepkit.base.recipe_files import find_recipe, import_recipe
from stepkit.base.typed.clashes import flag_of
from stepkit.base.typed.fields import field_names
from stepkit.cli import exits
from stepkit.cli.flags import TRAIN_FLAGS, parse_flags
from stepkit.cli.parsing import RecipeName, Switch, first_operand, flag_names, parse_command
from stepkit.cli.startup import import_tensorflow

_AXES = ("plan", "devices", "precision", "threads", "batch_size")
_PROG = "stepkit bench"

_Axis = Annotated[UseAppendAction[list[list[str]]], arg(metavar="VALUE [VALUE ...]", help_behavior_hint="")]
_FOLDER_OR_NOTHING = PrimitiveConstructorSpec(
    nargs="?",  # type: ignore[arg-type]
    metavar="[DIR]",
    instance_from_str=lambda words: Path(words[0] or "profile"),
    is_instance=lambda value: value is None or isinstance(value, Path),
    str_from_instance=lambda value: [str(value)],
)


@dataclass(frozen=True)
class Flags:
    """Measure a recipe's speed, FLOPs and use of time under each plan and setting. Its other flags work as for train.

    Give each setting one or several values. Every combination is measured.
    """

    # a Python file, or a shipped recipe
    recipe: RecipeName
    # default: eager graph xla fused
    plan: _Axis = field(default_factory=list)
    # as in: gpu:0 gpu:0,1
    devices: _Axis = field(default_factory=list)
    # as in: float32 mixed_bfloat16
    precision: _Axis = field(default_factory=list)
    # CPU threads inside one op
    threads: _Axis = field(default_factory=list)
    # the config's batch_size
    batch_size: _Axis = field(default_factory=list)
    # turns of each setting
    rounds: int = 5
    # length of a turn
    seconds: float = 1.0
    # print JSON instead of a table
    json: Switch = False
    # trace the fastest setting
    profile: Annotated[Path | None, _FOLDER_OR_NOTHING] = None


def main(arguments: Sequence[str]) -> int:
    source = find_recipe(first_operand(Flags, arguments, prog=_PROG))
    import_tensorflow()
    recipe = import_recipe(source)
    asked, others = parse_command(Flags, arguments, field_names(recipe.config), prog=_PROG, also=TRAIN_FLAGS)
    changes, config = parse_flags(
        others, recipe.options, recipe.config, prog=_PROG, description="", own=flag_names(Flags)
    )
    from stepkit.benchmarking.axes import axes_of
    from stepkit.benchmarking.bench import bench_request
    from stepkit.benchmarking.rounds import Turns
    from stepkit.children.request import Request

    axes = axes_of(**{name: _values(name, getattr(asked, name)) for name in _AXES if getattr(asked, name)})
    request = Request(asked.recipe, dataclasses.replace(recipe, config=config), changes, source)
    report = bench_request(request, axes, Turns(asked.rounds, asked.seconds), asked.profile, others)
    print(json.dumps(report, indent=2)) if asked.json else report.print_to(Console())
    return exits.FAILED if report["fastest"] is None else exits.DONE


def _values(name: str, typed: list[list[str]]) -> list[Any]:
    comma = r",(?!\d)" if name == "devices" else ","  # gpu:0,1 is one value.
    values = dict.fromkeys(each for text in itertools.chain(*typed) for each in re.split(comma, text) if each)
    if not values or not all(typed):
        raise StepkitError(f"{flag_of(name)} was given no value. Give one or several.")
    read: Callable[[str], Any] = int if name in ("threads", "batch_size") else str
    if read is int and (wrong := [each for each in values if not re.fullmatch(r"\d{1,9}", each) or not int(each)]):
        raise StepkitError(f"{flag_of(name)} was given '{wrong[0]}'. Give whole numbers, 1 or more and below 10^9.")
    return list(map(read, values))
