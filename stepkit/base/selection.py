"""The `restore` option: which parts of a step come from a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stepkit.base.errors import StepkitError, shown

GROUPS = ("all", "models", "optimizers")


@dataclass(frozen=True)
class Selection:
    groups: frozenset[str]
    names: Mapping[str, str]  # From a name in the step to its name in the checkpoint.

    def __str__(self) -> str:
        names = (name if name == saved else f"{name}={saved}" for name, saved in self.names.items())
        return ",".join(sorted([*self.groups, *names]))


def parse_selection(value: str | Sequence[str]) -> Selection:
    groups: set[str] = set()
    names: dict[str, str] = {}
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
    for entry in text.split(",") if isinstance(text, str) else [""]:
        sides = [side.strip() for side in entry.split("=")]
        if len(sides) > 2 or not all(sides) or names.get(sides[0], sides[-1]) != sides[-1]:
            raise StepkitError(
                f"restore is {shown(value)}. Give all, models, optimizers, or names such as "
                "generator,g_optimizer or encoder=backbone (the step's name, then the saved one), each once."
            )
        if len(sides) == 1 and sides[0] in GROUPS:
            groups.add(sides[0])
        else:
            names[sides[0]] = sides[-1]
    return Selection(frozenset(groups), names)
