"""`stepkit bench RECIPE`: times a recipe under each combination of the settings that the flags give."""

import dataclasses
import itertools
import json
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import UseAppendAction, arg
from tyro.constructors import PrimitiveConstructorSpec

from stepkit.base.errors import RunFailed, StepkitError
from stepkit.base.options import override
from stepkit.base.recipe import Recipe
from stepkit.base.recipe_files import find_recipe, import_recipe
from stepkit.cli import exits
from stepkit.cli.clashes import flag_of
from stepkit.cli.config_file import field_names
from stepkit.cli.flags import TRAIN_FLAGS, parse_flags
from stepkit.cli.parsing import RecipeName, Switch, first_operand, parse_command
from stepkit.cli.startup import import_tensorflow

_AXES = ("plan", "devices", "precision", "threads", "batch_size")
_PLANS = ["eager", "graph", "xla", "fused"]
_MAX_ROUNDS = 10_000
_MAX_SECONDS = 86_400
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
    """Measure a recipe's speed under each plan and setting. Its other flags work as for train.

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
    fields = field_names(recipe.config)
    asked, others = parse_command(Flags, arguments, fields, prog=_PROG, also=TRAIN_FLAGS)
    if not 0 < asked.rounds <= _MAX_ROUNDS or not 0 < asked.seconds <= _MAX_SECONDS:
        raise StepkitError(f"--rounds and --seconds must be above 0, and at most {_MAX_ROUNDS:,} and {_MAX_SECONDS:,}.")
    from stepkit.benchmarking.results import hardware, results_of
    from stepkit.benchmarking.rounds import measure
    from stepkit.cli.commands.bench_table import print_table, telling
    from stepkit.driver.startup.changes import versions

    settings = _settings(source, recipe, asked, others)
    with telling() as tell:
        results = results_of(measure(settings, asked.rounds, asked.seconds, tell))
        sound = [index for index, each in enumerate(results) if each["error"] is None]
        best = max(sound, key=lambda index: results[index]["examples_per_second"], default=None)
        if best is not None and asked.profile is not None:
            tell("profiling")
            _profile(settings[best], asked.seconds, asked.profile)
    flags = None if best is None else shlex.join([*others, *_flags(results[best], asked, fields)])
    report: dict[str, Any] = {
        "recipe": asked.recipe,
        "hardware": hardware(),
        "versions": versions(),
        "results": results,
        "fastest": best,
        "flags": flags,
        "profile": flags and asked.profile and str(asked.profile),
    }
    print(json.dumps(report, indent=2)) if asked.json else print_table(report)
    return exits.FAILED if best is None else exits.DONE


def _settings(source: Path, recipe: Recipe, asked: Flags, others: list[str]) -> list[Any]:
    from stepkit.children.setting import Setting
    from stepkit.store.config import as_json

    changes, config = parse_flags(others, recipe.options, recipe.config, prog=_PROG, description="")
    if asked.batch_size and not (dataclasses.is_dataclass(config) and hasattr(config, "batch_size")):
        raise StepkitError("--batch-size sets the config's field batch_size, which this recipe lacks. Add it.")
    axes = {name: _values(name, getattr(asked, name)) for name in _AXES if getattr(asked, name)}
    axes = {"plan": _PLANS, **axes}
    settings = []
    for values in itertools.product(*axes.values()):
        options = {**changes, **dict(zip(axes, values, strict=True))}
        size = {"batch_size": options.pop("batch_size")} if "batch_size" in options else {}
        override(recipe.options, **options)  # Refuses a wrong value.
        settings.append(Setting(source, options, as_json(dataclasses.replace(config, **size) if size else config)))
    return settings


def _values(name: str, typed: list[list[str]]) -> list[Any]:
    comma = r",(?!\d)" if name == "devices" else ","  # gpu:0,1 is one value.
    values = dict.fromkeys(each for text in itertools.chain(*typed) for each in re.split(comma, text) if each)
    if not values or not all(typed):
        raise StepkitError(f"{flag_of(name)} was given no value. Give one or several.")
    if name == "plan" and "auto" in values:
        raise StepkitError("bench times each plan, so auto has no place in --plan. Leave the flag out for all.")
    read: Callable[[str], Any] = int if name in ("threads", "batch_size") else str
    if read is int and (wrong := [each for each in values if not re.fullmatch(r"\d{1,9}", each) or not int(each)]):
        raise StepkitError(f"{flag_of(name)} was given '{wrong[0]}'. Give whole numbers, 1 or more and below 10^9.")
    return list(map(read, values))


def _flags(result: dict[str, Any], asked: Flags, fields: list[str]) -> list[str]:
    names = (name for name in _AXES if name == "plan" or getattr(asked, name))
    return [word for name in names for word in (flag_of(name, fields), str(result[name]))]


def _profile(setting: Any, seconds: float, folder: Path) -> None:
    from stepkit.benchmarking.timing import write_profile
    from stepkit.children.child import Child, ChildFailed

    with closing(Child(write_profile, setting, seconds, folder.absolute())) as child:
        try:
            child.turn()
        except ChildFailed as error:
            raise RunFailed(f"The profile could not be written to {folder}: {error}") from None
