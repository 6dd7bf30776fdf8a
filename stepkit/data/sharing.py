"""Generators that more than the training data may draw from, such as one at the top of the recipe."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stepkit.base.log import logger
from stepkit.data.sources.generators import Generators, States, changes
from stepkit.data.sources.opening import batches_of
from stepkit.data.stream import Position, Stream


class SharedGenerators:
    """A jump sets every generator that the training data can reach, though others may be the ones who draw."""

    def __init__(self, target: Position, state: dict[str, Any]) -> None:
        self._passes, self._latest = target.passes, state.get("latest")
        self._of_evaluation = Generators([])
        self._after_evaluation: States = {}
        self._opened_with: set[str] = set()  # The next evaluation's first batch is drawn at the start.

    @property
    def are_saved(self) -> bool:
        return self._latest is not None

    def place_aside(self, evaluation: Stream, place: Callable[[Stream], Stream]) -> None:
        """What that draws is set aside until `catch_up`, so that the training data starts as it first did."""
        at_first = _generators_of(evaluation)
        first_states = at_first.read(at_first.own)
        evaluation = place(evaluation)
        generators = _generators_of(evaluation)
        unopened, in_use = generators.read(generators.own), evaluation.current.generators_in_use()
        self._of_evaluation, self._after_evaluation = generators, generators.read(generators.own)
        names = generators.identities(generators.own)
        self._opened_with = {
            *changes(self._after_evaluation, unopened),
            *(names[each] for each in in_use & names.keys()),
        }
        at_first.write(first_states)

    def warn_of_any_in_both(self, training: Stream) -> None:
        """Right after it is placed."""
        if training.current.generators_in_use() & self._of_evaluation.identities(self._opened_with).keys():
            logger.warning(
                "The training data and the evaluation data draw from one random generator, so the run continues, "
                "but not exactly. Give each a generator of its own, or draw from np.random."
            )

    def catch_up(self, training: Stream) -> None:
        """Undoes what starting again has drawn, as in building the step."""
        self._of_evaluation.write(self._after_evaluation)
        if self._latest is not None and training.opened is not None and training.passes == self._passes:
            training.opened.catch_up(self._latest)
        self._of_evaluation.write({name: self._after_evaluation[name] for name in self._opened_with})


def also_undoing_draws(undo: Callable[[], None], training: Stream) -> Callable[[], None]:
    """For an evaluation or hooks that the run will not count."""
    current = training.current
    latest = current.latest_draws()

    def both() -> None:
        undo()
        if latest is not None:
            current.catch_up(latest)

    return both


def _generators_of(stream: Stream) -> Generators:
    source = batches_of(stream.source)
    return Generators([] if isinstance(source, tf.data.Dataset) else source)
