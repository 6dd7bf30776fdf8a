"""A model that is made inside the step, and so anew for each batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.frames import last_place
from stepkit.base.typed.silence import MADE_ANEW
from stepkit.compat.advice import made_anew
from stepkit.compat.watching import current_frames
from stepkit.mistakes.mistake import Mistake
from stepkit.step.state.inventory import Inventory


class Births:
    """For the eager plan, where TensorFlow does not refuse it."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._latest: dict[str, Any] = {}  # For each line, a trainable variable that it made in the latest step.
        self._earlier: dict[str, Any] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._earlier, self._latest = self._earlier | self._latest, {}
        try:
            with tf.variable_creator_scope(self._create):
                yield
        except StepkitError as error:  # An optimizer refuses the new weights, with advice that would mislead.
            if mistake := next(self.mistakes(), None):
                raise StepkitError(mistake.words) from error
            raise

    def mistakes(self) -> Iterator[Mistake]:
        """A line makes weights again, and those that it made before were not kept."""
        for place in sorted(self._earlier.keys() & self._latest.keys()):
            self._inventory.refresh()
            if not any(each is self._earlier[place] for each in self._inventory.variables.values()):
                yield Mistake(MADE_ANEW, place, made_anew(place))

    def _create(self, next_creator: Callable[..., Any], **arguments: Any) -> Any:
        variable = next_creator(**arguments)
        if variable.trainable:
            self._latest[last_place(current_frames())] = variable
        return variable
