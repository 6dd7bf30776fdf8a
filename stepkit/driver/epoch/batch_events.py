"""Tells a listener of the batches of training or of evaluation, if it has asked for them."""

from stepkit.base.events import Listener


class BatchEvents:
    def __init__(self, listener: Listener, task: str) -> None:
        self._listener = listener
        self._task = task
        self._stride = listener.batch_stride(task)

    def before_call(self, done: int) -> int | None:
        """Gives the most steps that the call may take."""
        if self._stride is None:
            return None
        if done % self._stride == 0:
            self._listener.on_batch_start(self._task, done)
        return self._stride - done % self._stride

    def after_call(self, done: int, *, is_last: bool, pass_has_ended: bool) -> bool:
        """Whether these batches were the last, since they are or since the listener says so."""
        is_last = is_last or self._listener.cuts_short(self._task, pass_has_ended=pass_has_ended)
        if self._stride is None or not (is_last or done % self._stride == 0):
            return is_last
        self._listener.on_batch_end(self._task, (done - 1) // self._stride * self._stride)
        return is_last or self._listener.cuts_short(self._task, pass_has_ended=pass_has_ended)
