"""The settings that a benchmark varies, and their combinations."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from stepkit.base.errors import StepkitError, shown
from stepkit.base.options import OPTION_NAMES, override
from stepkit.base.typed.clashes import flag_of
from stepkit.base.typed.spans import is_count
from stepkit.children.parcel import Parcel
from stepkit.children.request import Request, named_devices
from stepkit.children.setting import RecipeFile, Setting

Axes = dict[str, list[Any]]

_PLANS = ["eager", "graph", "xla", "fused"]


def axes_of(**given: Any) -> Axes:
    """Each is one value, several or None. The plan is always among them."""
    return {"plan": _PLANS} | {name: _values(name, each) for name, each in given.items() if each is not None}


def settings_for(request: Request, source: RecipeFile | Parcel, axes: Axes) -> list[Setting]:
    if "batch_size" in axes and "batch_size" not in request.fields:
        raise StepkitError("bench varies the config's field batch_size, which this recipe lacks. Add it.")
    settings = []
    for values in itertools.product(*axes.values()):
        options = {**request.options, **dict(zip(axes, values, strict=True))}
        size = options.pop("batch_size", None)
        override(request.recipe.options, **options)  # Refuses a wrong value.
        settings.append(Setting(source, options, size))
    return settings


def flags_for(keywords: Mapping[str, Any], fields: Collection[str]) -> list[str]:
    """How `stepkit train` is given them."""
    words = []
    for name, value in keywords.items():
        flag = flag_of(name, fields if name in OPTION_NAMES else ())
        if isinstance(value, bool):
            group, dot, plain = flag.removeprefix("--").rpartition(".")
            words += [flag if value else f"--{group}{dot}no-{plain}"]
        else:
            words += [flag, *map(str, value if isinstance(value, list | tuple) else [value])]
    return words


def _values(name: str, given: Any) -> list[Any]:
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not values:
        raise StepkitError(f"{name} was given no value. Give one or several.")
    if name == "plan" and "auto" in values:
        raise StepkitError("bench times each plan, so auto has no place among them. Leave the plan out for all.")
    if name in ("threads", "batch_size"):
        for wrong in itertools.filterfalse(is_count, values):
            raise StepkitError(f"{name} was given {shown(wrong)}. Give whole numbers, 1 or more.")
        values = list(map(int, values))
    values = list(map(named_devices, values))
    return [each for index, each in enumerate(values) if each not in values[:index]]
