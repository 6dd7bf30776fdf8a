"""The Python attributes that callbacks set on a model. As in `Model.fit`, a traced step does not see them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stepkit.base.errors import some_of
from stepkit.base.log import logger
from stepkit.driver.step_runner import StepRunner
from stepkit.step.state.settings import Settings
from stepkit.step.state.trainable_flags import write_flags
from stepkit.step.state.walk import Path, is_container, walk

_KERAS_OWN = ("stop_training", "stop_evaluating", "built")


class ModelChanges:
    """Keeps those that do count, for a resume: before the first step, in eager mode, or with a new train function."""

    def __init__(self, runner: StepRunner, *, is_watching: bool) -> None:
        self.kept: dict[Path, Any] = {}
        self._runner = runner
        self._model = runner.record.step
        self._is_watching = is_watching

    @contextmanager
    def watching(self, *, is_before_first_step: bool) -> Iterator[None]:
        if not self._is_watching:
            yield
            return
        before, function = Settings(self._model), getattr(self._model, "train_function", None)
        yield
        changes = Settings(self._model).reassigned_since(before)
        changes = {path: value for path, value in changes.items() if path[-1] not in _KERAS_OWN}
        is_remade = getattr(self._model, "train_function", None) is not function
        if is_remade or (changes and (is_before_first_step or self._runner.training.name == "eager")):
            self.kept |= changes
            self._runner.inventory.refresh()
            self._runner.forget()
        elif changes:
            logger.warning(
                f"A callback has set {some_of(sorted(map('.'.join, changes)), 3)}. As in Model.fit, the traced "
                "step does not see that, and no checkpoint holds it. Keep a number in a keras.Variable. To unfreeze "
                "layers, compile and fit again."
            )

    def restore(self, changes: dict[Path, Any]) -> None:
        self.kept = dict(changes)
        holders = dict(walk(self._model)) if changes else {}
        for (*place, name), value in changes.items():
            holder = holders.get(tuple(place))
            if isinstance(holder, list):
                holder[int(name)] = value
            elif isinstance(holder, dict) and name in holder:
                holder[name] = value
            elif holder is not None and not is_container(holder) and name != "trainable":
                setattr(holder, name, value)
        write_flags(
            self._model, {"/".join(path[:-1]): flag for path, flag in changes.items() if path[-1] == "trainable"}
        )
