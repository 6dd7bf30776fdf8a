"""Collects what the step, the hooks, the loggers and the listener give to `get_state()`, and hands it back."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from stepkit.base.events import Stateful, is_stateful
from stepkit.base.log import logger
from stepkit.base.recipe import Parts
from stepkit.store.python_values import Unsavable, copied

STEP = "step"


def stateful_parts(parts: Parts) -> dict[str, Stateful]:
    """All but the step, by their names in a checkpoint."""
    found: dict[str, Any] = {"callbacks": parts.listener}
    for kind, functions in (("hooks", parts.hooks), ("loggers", parts.loggers)):
        owners = (getattr(each, "__self__", each) for each in functions)
        found |= {f"{kind}/{name}": each for name, each in by_class_name(owners).items()}
    return {name: each for name, each in found.items() if is_stateful(each)}


def by_class_name(objects: Iterable[Any]) -> dict[str, Any]:
    """`Name`, `Name:1` and so on, so that adding one of another class renames none."""
    counts: Counter[str] = Counter()
    named = {}
    for each in objects:
        name = type(each).__name__
        named[f"{name}:{counts[name]}" if counts[name] else name] = each
        counts[name] += 1
    return named


def read_states(holders: Mapping[str, Stateful]) -> dict[str, Any]:
    """Copies, which later changes do not reach."""
    states = {}
    for name, holder in holders.items():
        try:
            states[name] = copied(holder.get_state())
        except Unsavable as why:
            logger.warning(
                f"The state of {type(holder).__name__} is not saved, so a resume will not be exact: in what its "
                f"get_state returns, {why}. Return only numbers, text, arrays, and lists and dicts of those."
            )
    return states


def write_states(holders: Mapping[str, Stateful], states: Mapping[str, Any]) -> None:
    for name, holder in holders.items():
        if name in states:
            holder.set_state(copied(states[name]))
