"""Optuna's study, in the sweep's folder. Everything that is asked of Optuna is asked here."""

import warnings
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stepkit.base.extras import import_extra
from stepkit.store.files import replace_file
from stepkit.sweeps.space.ranges import Range

Dimension = Range | Sequence[str]
Values = dict[str, Any]  # A number for each range and one of its choices for each list, as the trials get them.

JOURNAL = "study.journal"


def import_optuna() -> Any:
    optuna = import_extra("optuna", "optuna", "--trials")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna


class Study:
    def __init__(self, folder: Path, name: str, dimensions: Mapping[str, Dimension], direction: str) -> None:
        self._optuna = optuna = import_optuna()
        self._dimensions = dimensions
        self._distributions = {label: self._distribution(each) for label, each in dimensions.items()}
        _clear_up_after_a_kill(journal := folder.absolute() / JOURNAL)
        self._storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(journal)))
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=name,
            direction={"min": "minimize", "max": "maximize"}[direction],
            pruner=optuna.pruners.MedianPruner(),
            load_if_exists=True,
        )
        for each in self._study.trials:
            if "values" not in each.user_attrs and not each.state.is_finished():  # Killed while it was proposed.
                self.tell(each.number, "FAIL")

    def records(self) -> list[Any]:
        """Optuna's frozen trials, oldest first. Each has its `Values` as the user attribute "values"."""
        return [each for each in self._study.get_trials(deepcopy=False) if "values" in each.user_attrs]

    def values_of_other_studies(self) -> list[Values]:
        """Those that lie within this one's dimensions, oldest first."""
        names = [each for each in self._optuna.get_all_study_names(self._storage) if each != self._study.study_name]
        studies = (self._optuna.load_study(study_name=name, storage=self._storage) for name in names)
        found = (each.user_attrs.get("values", {}) for study in studies for each in study.trials)
        return [each for each in found if each.keys() == self._dimensions.keys() and self._fits(each)]

    def ask(self) -> tuple[Any, Values]:
        """The sampler is seeded by the count of proposals, so it has no state that a kill could lose."""
        seed = zlib.crc32(f"proposal {len(self.records())}".encode())
        with warnings.catch_warnings(action="ignore", category=self._optuna.exceptions.ExperimentalWarning):
            self._study.sampler = self._optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        trial = self._study.ask(self._distributions)
        values = {
            label: each.rounded(trial.params[label]) if isinstance(each, Range) else trial.params[label]
            for label, each in self._dimensions.items()
        }
        trial.set_user_attr("values", values)
        return trial, values

    def add(self, values: Values) -> Any:
        """A running trial with values that are known already."""
        self._study.add_trial(
            self._optuna.trial.create_trial(
                state=self._optuna.trial.TrialState.RUNNING,
                params=values,
                distributions=self._distributions,
                user_attrs={"values": values},
            )
        )
        return self.reopen(self.records()[-1].number)

    def reopen(self, number: int) -> Any:
        study_id = self._storage.get_study_id_from_name(self._study.study_name)
        return self._optuna.Trial(self._study, self._storage.get_trial_id_from_study_id_trial_number(study_id, number))

    def tell(self, number: int, state: str, value: float | None = None) -> None:
        self._study.tell(number, value, self._optuna.trial.TrialState[state])

    def _distribution(self, dimension: Dimension) -> Any:
        kinds = self._optuna.distributions
        if not isinstance(dimension, Range):
            return kinds.CategoricalDistribution(dimension)
        kind = kinds.IntDistribution if dimension.is_whole else kinds.FloatDistribution
        return kind(dimension.low, dimension.high, log=dimension.is_log)

    def _fits(self, values: Values) -> bool:
        return all(_holds(each, values[label]) for label, each in self._dimensions.items())


def _holds(dimension: Dimension, value: Any) -> bool:
    if not isinstance(dimension, Range):
        return value in dimension
    return isinstance(value, int if dimension.is_whole else float) and dimension.low <= value <= dimension.high


def _clear_up_after_a_kill(journal: Path) -> None:
    """The sweep holds the folder, so a lock of Optuna's is stale. It would not read past half a line, either."""
    journal.with_name(f"{journal.name}.lock").unlink(missing_ok=True)
    if journal.is_file() and (content := journal.read_bytes()) and not content.endswith(b"\n"):
        replace_file(journal, content[: content.rfind(b"\n") + 1])
