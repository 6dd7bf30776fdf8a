"""The trials of a grid: every combination."""

from collections.abc import Sequence

from stepkit.sweeps.folder import SweepFolder
from stepkit.sweeps.space.trial import Trial
from stepkit.sweeps.trial_run import TrialRun


class Grid:
    def __init__(self, trials: Sequence[Trial], folder: SweepFolder) -> None:
        self.runs = [TrialRun(trial, folder) for trial in trials]
        self.total = len(self.runs)
        self._unasked = self.runs

    def more(self) -> Sequence[TrialRun]:
        runs, self._unasked = self._unasked, []
        return runs

    def review(self) -> None:
        """A grid prunes nothing."""
