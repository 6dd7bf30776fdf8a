"""Optimizers that the step holds, and never applies."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from stepkit.base.errors import listing
from stepkit.base.silence import IDLE_OPTIMIZER
from stepkit.compat.functions import shadowed, unconverted
from stepkit.compat.in_keras import keras_internals
from stepkit.compat.in_keras.nested_optimizers import updating_optimizers, with_inner_optimizers
from stepkit.mistakes.mentions import names_used_by
from stepkit.mistakes.mistake import Mistake
from stepkit.optimize.updates import NAMED_OPTIMIZERS
from stepkit.step.record import StepRecord
from stepkit.step.state.inventory import Inventory, backing
from stepkit.step.state.walk import walk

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
        self._counters: set[str] = set()  # The Python numbers that the step has changed as it ran.

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = _numbers(self._record.step)
        with ExitStack() as stack:
            for optimizer in {id(each): each for each in self._inventory.optimizers.values()}.values():
                stack.enter_context(shadowed(optimizer, {"apply": self._noting(optimizer, optimizer.apply)}))
            yield
        self._counters |= {name for name, now in _numbers(self._record.step).items() if before.get(name, now) != now}

    def mistakes(self, *, is_traced: bool, has_seen_all: bool) -> Iterator[Mistake]:
        """Unless it `has_seen_all` that this stage can do, only an optimizer that no code speaks of is sure to idle."""
        counters = self._counters if is_traced else set()
        may_change = not has_seen_all or self._record.start_epoch is not None or bool(self._later_code)
        for name, optimizer in optimizers_to_apply(self._record).items():
            family = with_inner_optimizers(optimizer)
            if any(id(each) in self._applied or each in NAMED_OPTIMIZERS for each in family):
                continue
            if counters:
                yield never_applied(
                    name,
                    f"{self._record.name} changes the Python attribute {listing(counters)} as it trains, but Python "
                    "runs only while the step is traced, so a branch on that always goes one way. Branch with "
                    "`if self.every(k):` in a stepkit.TrainStep, or count in a tf.Variable.",
                )
            elif not (
                any(each.iterations.numpy() for each in family) or (may_change and self._is_mentioned(optimizer))
            ):
                yield never_applied(name)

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


def _numbers(step: Any) -> dict[str, Any]:
    """Keras's own objects set some as they are built."""
    found = walk(step, lambda each: not isinstance(each, keras.Layer | keras.Optimizer | keras.Metric))
    return {".".join(path): value for path, value in found if type(value) is int}
