"""Write the training step once, and stepkit runs it."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepkit import metrics
    from stepkit.base.epoch import Epoch, Stop
    from stepkit.base.errors import Diverged, RunFailed, StepkitError
    from stepkit.base.options import Options
    from stepkit.base.recipe import Recipe
    from stepkit.benchmarking.bench import bench
    from stepkit.checking.check import check
    from stepkit.data.endless import endless
    from stepkit.data.images.loader import images
    from stepkit.data.sources.arrays import Arrays
    from stepkit.data.sources.opening import EachPass
    from stepkit.data.sources.own_rows import OwnRows
    from stepkit.distribute.gathering import gather, share
    from stepkit.inference.exporting.export import export
    from stepkit.inference.load import load
    from stepkit.inference.running import evaluate, predict
    from stepkit.inference.sampling.sample import sample
    from stepkit.optimize.minimize import minimize
    from stepkit.report.loggers.writer import RunInfo, Writer
    from stepkit.report.run import Run
    from stepkit.step.logs.terms import Mean, Weighted
    from stepkit.step.state.averaging import averaged
    from stepkit.step.train_step import TrainStep
    from stepkit.training.fit import fit
    from stepkit.training.train import train

__all__ = [
    "Arrays", "Diverged", "EachPass", "Epoch", "Mean", "Options", "OwnRows", "Recipe", "Run", "RunFailed",
    "RunInfo", "StepkitError", "Stop", "TrainStep", "Weighted", "Writer",
    "averaged", "bench", "check", "endless", "evaluate", "export", "fit", "gather", "images", "load", "metrics",
    "minimize", "predict", "sample", "share", "train",
]  # fmt: skip

# Each name is imported when it is first used, so that `stepkit --help` does not wait for TensorFlow.
_HOMES = {
    "Arrays": "data.sources.arrays",
    "Diverged": "base.errors",
    "EachPass": "data.sources.opening",
    "Epoch": "base.epoch",
    "Mean": "step.logs.terms",
    "Options": "base.options",
    "OwnRows": "data.sources.own_rows",
    "Recipe": "base.recipe",
    "Run": "report.run",
    "RunFailed": "base.errors",
    "RunInfo": "report.loggers.writer",
    "StepkitError": "base.errors",
    "Stop": "base.epoch",
    "TrainStep": "step.train_step",
    "Weighted": "step.logs.terms",
    "Writer": "report.loggers.writer",
    "averaged": "step.state.averaging",
    "bench": "benchmarking.bench",
    "check": "checking.check",
    "endless": "data.endless",
    "evaluate": "inference.running",
    "export": "inference.exporting.export",
    "fit": "training.fit",
    "gather": "distribute.gathering",
    "images": "data.images.loader",
    "load": "inference.load",
    "metrics": "metrics",
    "minimize": "optimize.minimize",
    "predict": "inference.running",
    "sample": "inference.sampling.sample",
    "share": "distribute.gathering",
    "train": "training.train",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'stepkit' has no attribute '{name}'")
        from contextlib import nullcontext

        from stepkit.base.quiet import quiet_start

        imports_tensorflow = "tensorflow" not in sys.modules and not _HOMES[name].startswith(("base.", "report."))
        with quiet_start() if imports_tensorflow else nullcontext():
            home = importlib.import_module(f"stepkit.{_HOMES[name]}")
        value = globals()[name] = home if name == _HOMES[name] else getattr(home, name)
        return value
