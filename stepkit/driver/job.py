"""One call of `train`: what it was given, and what it holds open."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import tensorflow as tf

from stepkit.base.options import Options
from stepkit.base.recipe import Parts
from stepkit.distribute.coordinator import Coordinator
from stepkit.driver.interrupts import Interrupts
from stepkit.driver.saving.storage import Storage
from stepkit.report.reporter import Reporter


@dataclass(frozen=True)
class Job:
    parts: Parts
    options: Options
    strategy: tf.distribute.Strategy
    coordinator: Coordinator
    storage: Storage | None  # Only the chief has it.
    reporter: Reporter
    interrupts: Interrupts
    at_its_end: ExitStack

    @property
    def run_dir(self) -> Path | None:
        """For the user's code to write in: of a run at a URL, the working copy."""
        if self.storage is None:
            return None
        self.storage.folder.require_lease()
        return self.storage.folder.usable_path()

    @property
    def address(self) -> Path | str | None:
        return None if self.storage is None else self.storage.folder.address()

    @property
    def is_saved(self) -> bool:
        return self.options.run_dir is not None

    def wants_samples(self) -> bool:
        return self.is_saved or self.coordinator.from_chief("the samples", self.reporter.wants_samples)

    def wants_activity(self) -> bool:
        """To show metrics, every worker must take part in reading them."""
        return self.coordinator.from_chief("the display", self.reporter.display.wants_activity())
