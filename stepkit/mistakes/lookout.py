"""Watches a training step while it is traced, or in its first eager steps, and warns. It adds nothing to a graph."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from stepkit.base.log import logger
from stepkit.base.typed.silence import BROADCAST, WARNINGS
from stepkit.compat.versions import trying_speed_up
from stepkit.compat.watching import watching_layers, watching_real_ops
from stepkit.mistakes.broadcasts import Broadcasts
from stepkit.mistakes.idle_optimizers import Applications
from stepkit.mistakes.made_anew import Births
from stepkit.mistakes.mistake import Mistake
from stepkit.mistakes.training_mode import Modes
from stepkit.step.state.inventory import Inventory


class Lookout:
    """By default it is silent, as for evaluation. `later_code` has the run's hooks and callbacks."""

    def __init__(
        self, inventory: Inventory, silenced: Iterable[str] = WARNINGS, later_code: Sequence[Any] = ()
    ) -> None:
        self._title = f"{inventory.record.name}.{'train_step' if inventory.record.is_compiled_model else 'train'}"
        self._inventory = inventory
        self._silenced = frozenset(silenced)
        self._told: set[tuple[str, str]] = set()
        self._modes = Modes(inventory)
        self._applications = Applications(inventory, later_code)
        self._births = Births(inventory)
        self._stage = _EagerStage()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Around the traces of all variants."""
        with self._watching(None):
            yield
        self._tell(self._modes.mistakes(self._applications.trained))
        self._tell(self._applications.mistakes(is_traced=True, has_seen_all=True))

    @contextmanager
    def stepping(self, batch: Any, number: int) -> Iterator[Callable[[int], bool]]:
        """Around eager step `number`, from 1. Gives its answers to `every`. Only a new variant is watched."""
        stage, had_seen_all = self._stage, self._stage.has_seen_all()
        is_new = stage.is_new(number)
        with self._watching(batch) if is_new else nullcontext(), self._births.watching():
            yield lambda period: stage.is_due(number, period)
        stage.count(number)
        self._tell(self._births.mistakes())
        if is_new:
            self._inventory.refresh()
            self._tell(self._applications.mistakes(is_traced=False, has_seen_all=False))
        if stage.has_seen_all() and (is_new or not had_seen_all):
            self._tell(self._modes.mistakes(self._applications.trained))

    def rehearsing(self) -> AbstractContextManager[None]:
        """Around an eager step that is undone."""
        return self._births.watching()

    def forget(self) -> None:
        """The step has changed, so its variants are new again."""
        self._stage, self._births = _EagerStage(), Births(self._inventory)

    def end(self) -> None:
        """An eager step may branch on anything, so only the end of its run shows what it never does."""
        if self._stage.has_seen_all():
            self._tell(self._applications.mistakes(is_traced=False, has_seen_all=True))

    @contextmanager
    def _watching(self, batch: Any) -> Iterator[None]:
        broadcasts = Broadcasts(self._title)
        broadcasts.lineage.note_batch(batch)
        with ExitStack() as stack:
            if not self._silenced.issuperset(WARNINGS):
                stack.enter_context(self._applications.watching())
                with trying_speed_up("the warning about training=True"):
                    stack.enter_context(watching_layers(self._modes.note))
            if BROADCAST not in self._silenced:
                with trying_speed_up("the warning about shapes"):
                    stack.enter_context(watching_real_ops(broadcasts.note))
            yield
        self._tell(broadcasts.mistakes())

    def _tell(self, mistakes: Iterable[Mistake]) -> None:
        for mistake in () if self._silenced.issuperset(WARNINGS) else mistakes:
            if mistake.name not in self._silenced and mistake[:2] not in self._told:
                self._told.add(mistake[:2])
                logger.warning(str(mistake), extra={"mistake": mistake})


class _EagerStage:
    """Which variants have run since the step last changed."""

    def __init__(self) -> None:
        self.steps = 0
        self._periods: set[int] = set()
        self._variants: set[frozenset[int]] = set()

    def is_due(self, number: int, period: int) -> bool:
        self._periods.add(period)
        return number % period == 0

    def is_new(self, number: int) -> bool:
        return self._variant(number) not in self._variants

    def count(self, number: int) -> None:
        self.steps += 1
        self._variants.add(self._variant(number))

    def has_seen_all(self) -> bool:
        return self.steps >= math.lcm(*self._periods)

    def _variant(self, number: int) -> frozenset[int]:
        return frozenset(period for period in self._periods if number % period == 0)
