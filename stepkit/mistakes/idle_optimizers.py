"""Optimizers that the step holds, and never applies, or applies by a count that a trace has frozen."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from stepkit.base.errors import listing
from stepkit.base.typed.silence import IDLE_OPTIMIZER
from stepkit.compat.functions import shadowed, unconverted
from stepkit.compat.in_keras import keras_internals
from stepkit.compat.in_keras.nested_optimizers import updating_optimizers, with_inner_optimizers
from stepkit.mistakes.mentions import attributes_branched_on, names_used_by
from stepkit.mistakes.mistake import Mistake
from stepkit.optimize.updates import NAMED_OPTIMIZERS
from stepkit.step.record import StepRecord
from stepkit.step.state.counters import Counters
from stepkit.step.state.inventory import Inventory, backing
from stepkit.step.state.walk import Path, walk

_FIX = "Name it in the updates of minimize, or call its apply in the step, or remove it."
_REACHING_ANY = {"optimizers", "getattr", "vars", "__dict__"}


class Applications:
    """`later_code` has the hooks and callbacks. Like `start_epoch`, they may bring an optimizer in later."""

    def __init__(self, inventory: Inventory, later_code: Sequence[Any]) -> None:
        self.trained: set[int] = set()  # The ids of the variables that an optimizer was applied to.
        self._inventory = inventory
        self._record = inventory.record
        self._later_code = later_code
        self._applied: dict[int, keras.Optimizer] = {}
        self._counters = Counters(self._record.step)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._counters.watching())
            for optimizer in {id(each): each for each in self._inventory.optimizers.values()}.values():
                stack.enter_context(shadowed(optimizer, {"apply": self._noting(optimizer, optimizer.apply)}))
            yield

    def mistakes(self, *, is_traced: bool, has_seen_all: bool) -> Iterator[Mistake]:
        """Unless it `has_seen_all` that this stage can do, only an optimizer that no code speaks of is sure to idle."""
        counters = [path for path, first in self._counters.first_values.items() if is_traced and type(first) is int]
        has_blamed = False
        may_change = not has_seen_all or self._record.start_epoch is not None or bool(self._later_code)
        for name, optimizer in optimizers_to_apply(self._record).items():
            family = with_inner_optimizers(optimizer)
            if any(id(each) in self._applied or each in NAMED_OPTIMIZERS for each in family):
                continue
            if counters:
                has_blamed = True
                yield never_applied(name, self._why_frozen(counters))
            elif not (
                any(each.iterations.numpy() for each in family) or (may_change and self._is_mentioned(optimizer))
            ):
                yield never_applied(name)
        if counters and not has_blamed:  # The branch may go the way of the optimizer, in every step.
            conditions = attributes_branched_on([self._record.step])
            for path in (each for each in counters if each[-1] in conditions):
                yield Mistake(IDLE_OPTIMIZER, ".".join(path), self._why_frozen([path]), has_check=True)

    def _why_frozen(self, counters: list[Path]) -> str:
        return (
            f"{self._record.name} changes the Python attribute {listing(map('.'.join, counters))} as it trains, but "
            "Python runs only while the step is traced, so a branch on that always goes one way. Branch with "
            "`if self.every(k):` in a stepkit.TrainStep, or count in a tf.Variable."
        )

    def _noting(self, optimizer: keras.Optimizer, apply: Callable[..., Any]) -> Callable[..., Any]:
        @unconverted
        def noting(grads: Any, trainable_variables: Any = None, **more: Any) -> Any:
            given = None if trainable_variables is None else list(trainable_variables)
            result = apply(grads, given, **more)
            self._applied |= {id(each): each for each in with_inner_optimizers(optimizer)}
            self.trained.update(id(backing(each)) for each in given or keras_internals.trained_variables(optimizer))
            return result

        return noting

    def _is_mentioned(self, optimizer: keras.Optimizer) -> bool:
        """By its own name, or by that of an attribute which leads to it."""
        step = self._record.step
        attributes = getattr(step, "__dict__", {}).items()
        holders = (name for name, value in attributes if any(each is optimizer for _, each in walk(value, _is_open)))
        return not names_used_by([step, *self._later_code]).isdisjoint({*holders, *_REACHING_ANY})


def never_applied(name: str, fix: str = _FIX) -> Mistake:
    return Mistake(IDLE_OPTIMIZER, name, f"The optimizer '{name}' is never applied. {fix}")


def optimizers_to_apply(record: StepRecord) -> dict[str, keras.Optimizer]:
    """Without the RMSprop that `compile()` gives a model which asks for none."""
    found = record.members("optimizers")
    if record.is_compiled_model and "optimizer" in found:
        inner = updating_optimizers(found["optimizer"])[0]
        if type(inner) is keras.optimizers.RMSprop and not inner.built:
            del found["optimizer"]
    return found


def _is_open(value: Any) -> bool:
    return not isinstance(value, keras.Layer)
