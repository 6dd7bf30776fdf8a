"""The `eager` plan: plain Python, one step at a time, for breakpoints and prints."""

from contextlib import nullcontext

from stepkit.data.batches import as_tensors
from stepkit.data.specs import blank_batch
from stepkit.plans.plan import Plan
from stepkit.plans.tracing.audit import watching_python_draws
from stepkit.plans.variants import Answer, explore
from stepkit.step.state.inventory import rolled_back
from stepkit.step.state.newborn import new_variables_rolled_back


class EagerPlan(Plan):
    name = "eager"

    def build(self, *, thoroughly: bool = False) -> None:
        # Tracing would trip over the very code that this plan is for, so it runs real steps and undoes them.
        self.task.setup.inventory.refresh()
        if not self._is_too_early():
            self.specs.index_for(self.stream.current.spec())
        models = self.task.record.members("models").values()
        if thoroughly or not all(getattr(model, "built", True) for model in models):
            with self.task.building_randomness(self.done):
                explore(self._rehearse)
            self.task.setup.inventory.refresh()

    def advance(self, n: int) -> int:
        steps = super().advance(n)
        self.task.setup.inventory.refresh()
        return steps

    def forget(self) -> None:
        super().forget()
        self.task.lookout.forget()

    def _run_some(self, limit: int) -> int:
        self.task.reseed(self.done)
        with self._loading():
            batch = as_tensors(self.stream.current.peek())
        if not self.specs.known:
            self.specs.index_for(self.stream.current.spec())
        is_watched = self.task.setup.is_saved and self.task.is_training  # To watch, it walks the whole step.
        with (
            watching_python_draws(self.task) if is_watched else nullcontext(),
            self.task.lookout.stepping(batch, self.done + 1) as answer,
        ):
            rows, pairs = self.task.run(batch, answer)
        self.task.sums.totals = self.task.sums.added(self.task.sums.totals, rows, pairs)
        self.task.count_step()
        return self.stream.current.skip(1)

    def _is_too_early(self) -> bool:
        """For a batch from a source that reads the model, which may not be restored yet."""
        return self.stream.reads_the_model and bool(self.specs.known)

    def _rehearse(self, answer: Answer) -> None:
        batch = blank_batch(self.specs.known[0]) if self._is_too_early() else self.stream.current.peek()
        with rolled_back(self.task.setup.inventory), new_variables_rolled_back(), self.task.lookout.rehearsing():
            self.task.run(as_tensors(batch), answer)
