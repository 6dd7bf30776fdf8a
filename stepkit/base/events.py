"""What the driver tells a listener, in the order of a run, and the few things that it asks."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from stepkit.base.epoch import Values
from stepkit.base.options import Options


@runtime_checkable
class Stateful(Protocol):
    """A step, hook, logger or listener whose Python state goes into each checkpoint."""

    def get_state(self) -> Any: ...

    def set_state(self, state: Any, /) -> object: ...


def is_stateful(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("get_state", "set_state"))


class Listener:
    """This one does nothing. `task` is "train" or "evaluate", and batches count from 0 in each epoch."""

    is_active = False  # It may change the step, so the driver must be able to undo that.
    evaluates_in_place = False  # On the weights as they are, and what evaluation assigns stays.
    stop_reason: str | None = None  # Read after each epoch.

    def on_run_start(self, runner: Any, options: Options) -> None:
        """At every start: after its own `set_state`, and before the step is traced and restored."""

    def on_epoch_start(self, number: int) -> None:
        """Not again when a run resumes within the epoch."""

    def batch_stride(self, task: str) -> int | None:
        """Every how many batches it wants to hear. The host then waits for the device that often."""
        return None

    def on_batch_start(self, task: str, index: int) -> None: ...

    def on_batch_end(self, task: str, index: int) -> None:
        """`index` is the one that `on_batch_start` had."""

    def cuts_short(self, task: str, *, pass_has_ended: bool) -> bool:
        """Whether the epoch's training, or its evaluation, is to end now."""
        return False

    def wants_evaluation(self, number: int) -> bool:
        return True

    def on_evaluation_start(self) -> None: ...

    def on_evaluation_end(self, values: Values) -> None: ...

    def on_epoch_end(self, number: int, training: Values, validation: Values) -> Mapping[str, float]:
        """Gives more metrics for the history."""
        return {}

    def on_run_end(self) -> None:
        """After the last save of a run that is over, and again at each later start of it."""
