"""The `eager` plan: plain Python, one step at a time, for breakpoints and prints."""

import tensorflow as tf

from stepkit.data.batches import as_tensors
from stepkit.plans.audit import watching_python_draws
from stepkit.plans.plan import Plan
from stepkit.plans.variants import Answer, explore
from stepkit.step.state.inventory import rolled_back
from stepkit.step.state.newborn import new_variables_rolled_back


class EagerPlan(Plan):
    name = "eager"

    def build(self, *, thoroughly: bool = False) -> None:
        # Tracing would trip over the very code that this plan is for, so it runs real steps and undoes them.
        self.task.setup.inventory.refresh()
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

    def _run_some(self, limit: int) -> int:
        self.task.reseed(self.done)
        with watching_python_draws(self.task):
            rows, pairs = self._run(lambda period: (self.done + 1) % period == 0)
        self.task.sums.totals = self.task.sums.added(self.task.sums.totals, rows, pairs)
        self.task.count_step()
        return self.stream.current.skip(1)

    def _rehearse(self, answer: Answer) -> None:
        with rolled_back(self.task.setup.inventory), new_variables_rolled_back():
            self._run(answer)

    def _run(self, answer: Answer) -> tuple[list[int], tf.Tensor]:
        return self.task.run(as_tensors(self.stream.current.peek()), answer)
