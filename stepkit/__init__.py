"""Write the training step once, and stepkit runs it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepkit.base.epoch import Epoch, Stop
    from stepkit.base.errors import StepkitError
    from stepkit.base.options import Options
    from stepkit.base.recipe import Recipe
    from stepkit.data.arrays import Arrays
    from stepkit.data.endless import endless
    from stepkit.data.images.loader import images
    from stepkit.data.own_rows import OwnRows
    from stepkit.data.sources import EachPass
    from stepkit.driver.run import Run
    from stepkit.driver.train import train
    from stepkit.step.averaging import averaged
    from stepkit.step.minimize import minimize
    from stepkit.step.replicas import gather, share
    from stepkit.step.terms import Mean, Weighted
    from stepkit.step.train_step import TrainStep
    from stepkit.tools.inference import evaluate, predict
    from stepkit.tools.load import load

__all__ = [
    "Arrays", "EachPass", "Epoch", "Mean", "Options", "OwnRows", "Recipe", "Run", "StepkitError", "Stop",
    "TrainStep", "Weighted", "averaged", "endless", "evaluate", "gather", "images", "load",
    "minimize", "predict", "share", "train",
]  # fmt: skip

# Each name is imported when it is first used, so that `stepkit --help` does not wait for TensorFlow.
_HOMES = {
    "Arrays": "data.arrays",
    "EachPass": "data.sources",
    "Epoch": "base.epoch",
    "Mean": "step.terms",
    "Options": "base.options",
    "OwnRows": "data.own_rows",
    "Recipe": "base.recipe",
    "Run": "driver.run",
    "StepkitError": "base.errors",
    "Stop": "base.epoch",
    "TrainStep": "step.train_step",
    "Weighted": "step.terms",
    "averaged": "step.averaging",
    "endless": "data.endless",
    "evaluate": "tools.inference",
    "gather": "step.replicas",
    "images": "data.images.loader",
    "load": "tools.load",
    "minimize": "step.minimize",
    "predict": "tools.inference",
    "share": "step.replicas",
    "train": "driver.train",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'stepkit' has no attribute '{name}'")
        value = globals()[name] = getattr(importlib.import_module(f"stepkit.{_HOMES[name]}"), name)
        return value
