"""One call of `train`: what it was given, and what it holds open."""

from dataclasses import dataclass
from pathlib import Path

from stepkit.base.options import Options
from stepkit.base.recipe import Recipe
from stepkit.driver.interrupts import Interrupts
from stepkit.driver.storage import Storage
from stepkit.report.reporter import Reporter


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    options: Options
    source: Path | None  # The recipe's file, if it came from one.
    storage: Storage | None
    reporter: Reporter
    interrupts: Interrupts

    @property
    def run_dir(self) -> Path | None:
        return None if self.storage is None else self.storage.path
