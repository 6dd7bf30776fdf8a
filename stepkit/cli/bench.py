"""`stepkit bench RECIPE`."""

import argparse
import dataclasses
import itertools
import json
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from stepkit.base.errors import RunFailed, StepkitError
from stepkit.base.options import override
from stepkit.cli import exits
from stepkit.cli.flags import parse_flags
from stepkit.cli.startup import import_tensorflow
from stepkit.tools.recipe_files import find_recipe, import_recipe

_AXES = ("plan", "devices", "precision", "threads", "batch_size")
_PLANS = ["eager", "graph", "xla", "fused"]
_MAX_ROUNDS = 10_000
_MAX_SECONDS = 86_400
_DESCRIPTION = "Measure a recipe's speed under each plan and setting. Its other flags work as for train."


def main(arguments: Sequence[str]) -> int:
    asked, others = _parser().parse_known_args(arguments)
    if not 0 < asked.rounds <= _MAX_ROUNDS or not 0 < asked.seconds <= _MAX_SECONDS:
        raise StepkitError(f"--rounds and --seconds must be above 0, and at most {_MAX_ROUNDS:,} and {_MAX_SECONDS:,}.")
    source = find_recipe(asked.recipe)
    import_tensorflow()
    from stepkit.cli.bench_table import print_table, telling
    from stepkit.driver.changes import versions
    from stepkit.tools.bench.heats import measure
    from stepkit.tools.bench.results import hardware, results_of

    settings = _settings(source, asked, others)
    with telling() as tell:
        results = results_of(measure(settings, asked.rounds, asked.seconds, tell))
        sound = [index for index, each in enumerate(results) if each["error"] is None]
        best = max(sound, key=lambda index: results[index]["examples_per_second"], default=None)
        if best is not None and asked.profile is not None:
            tell("profiling")
            _profile(settings[best], asked.seconds, asked.profile)
    flags = None if best is None else shlex.join([*others, *_flags(results[best], asked)])
    report = {"recipe": asked.recipe, "hardware": hardware(), "versions": versions(), "results": results}
    report |= {"fastest": best, "flags": flags, "profile": flags and asked.profile and str(asked.profile)}
    print(json.dumps(report, indent=2)) if asked.json else print_table(report)
    return exits.FAILED if best is None else exits.DONE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stepkit bench", description=_DESCRIPTION, allow_abbrev=False)
    parser.add_argument("recipe", metavar="RECIPE", help="a Python file, or a shipped recipe")
    axes = parser.add_argument_group("settings", "Give each one or several values. Every combination is measured.")
    helps = ("default: " + " ".join(_PLANS), "as in: gpu:0 gpu:0,1", "as in: float32 mixed_bfloat16")
    for name, text in zip(_AXES, (*helps, "CPU threads inside one op", "the config's batch_size"), strict=True):
        axes.add_argument(f"--{name.replace('_', '-')}", nargs="+", action="extend", help=text)
    parser.add_argument("--rounds", type=int, default=5, help="turns of each setting (default: 5)")
    parser.add_argument("--seconds", type=float, default=1.0, help="length of a turn (default: 1)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--profile", nargs="?", type=Path, const=Path("profile"), metavar="DIR", help="trace the fastest setting"
    )
    return parser


def _settings(source: Path, asked: argparse.Namespace, others: list[str]) -> list[Any]:
    from stepkit.store.config import as_json
    from stepkit.tools.setting import Setting

    recipe = import_recipe(source)
    changes, config = parse_flags(others, recipe.options, recipe.config, prog="stepkit bench", description=_DESCRIPTION)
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


def _values(name: str, typed: list[str]) -> list[Any]:
    comma = r",(?!\d)" if name == "devices" else ","  # gpu:0,1 is one value.
    values = dict.fromkeys(each for text in typed for each in re.split(comma, text) if each)
    if name == "plan" and "auto" in values:
        raise StepkitError("bench times each plan, so auto has no place in --plan. Leave the flag out for all.")
    read: Callable[[str], Any] = int if name in ("threads", "batch_size") else str
    if read is int and (wrong := [each for each in values if not re.fullmatch(r"\d{1,9}", each) or not int(each)]):
        raise StepkitError(
            f"--{name.replace('_', '-')} was given '{wrong[0]}'. Give whole numbers, 1 or more and below 10^9."
        )
    return list(map(read, values))


def _flags(result: dict[str, Any], asked: argparse.Namespace) -> list[str]:
    names = (name for name in _AXES if name == "plan" or getattr(asked, name))
    return [word for name in names for word in (f"--{name.replace('_', '-')}", str(result[name]))]


def _profile(setting: Any, seconds: float, folder: Path) -> None:
    from stepkit.tools.bench.laps import write_profile
    from stepkit.tools.children import Child, ChildFailed

    with closing(Child(write_profile, setting, seconds, folder.absolute())) as child:
        try:
            child.turn()
        except ChildFailed as error:
            raise RunFailed(f"The profile could not be written to {folder}: {error}") from None
