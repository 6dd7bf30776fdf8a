"""What an optimizer's slots mean. They are stored by position, so equal shapes alone prove nothing."""

from typing import TypedDict

from stepkit.base.errors import StepkitError
from stepkit.compat import keras_internals
from stepkit.compat.nested_optimizers import updating_optimizers
from stepkit.step.state.inventory import Inventory, Owner, backing


class Layout(TypedDict):
    rule: str
    trains: list[str]  # In the order of the slots. Empty until the optimizer is built.


def optimizer_layouts(inventory: Inventory) -> dict[Owner, Layout]:
    paths = {id(variable): str(key) for key, variable in reversed(inventory.variables.items())}
    return {
        key.owner: Layout(
            rule="+".join(type(each).__name__ for each in updating_optimizers(optimizer)),
            trains=[paths.get(id(backing(each)), "") for each in keras_internals.trained_variables(optimizer)],
        )
        for key, optimizer in inventory.optimizers.items()
    }


def check_layout(name: str, own: Layout, saved: Layout, where: str) -> None:
    fix = "Put that back, or let it start fresh: --restore models."
    if own["rule"] != saved["rule"] and own["rule"] and saved["rule"]:  # A MultiOptimizer may make its own late.
        raise StepkitError(f"'{name}' is {own['rule']}, but the one in {where} is {saved['rule']}. {fix}")
    if own["trains"] != saved["trains"] and sorted(own["trains"]) == sorted(saved["trains"]):
        raise StepkitError(f"'{name}' is given its variables in another order than the one in {where} was. {fix}")
