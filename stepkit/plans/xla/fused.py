"""The `fused` plan: XLA compiles the loop too, over arrays that stay on the device."""

from stepkit.data.batches import DeviceFeed
from stepkit.plans.graph import Feed
from stepkit.plans.tracing.traced import TracedStep
from stepkit.plans.xla.compiled import XlaPlan


class FusedPlan(XlaPlan):
    """Other data, a short last batch and several replicas run as under `xla`."""

    name = "fused"

    def _feed(self, traced: TracedStep, limit: int) -> Feed:
        feed = None if self._compiled[traced] is None else self._device_feed(limit)
        return feed or self.stream.current.feed(limit)

    def _compile(self, traced: TracedStep, arguments: tuple[object, ...]) -> None:
        totals = self.task.sums.totals
        if (device_feed := self._device_feed(1)) is None:
            super()._compile(traced, arguments)
            return
        try:
            self._run(device_feed, 1)
            self.wait()
        finally:
            self.task.sums.totals = totals

    def _device_feed(self, limit: int) -> DeviceFeed | None:
        is_whole = self.task.setup.strategy.num_replicas_in_sync == 1
        return self.stream.current.device_feed(limit) if is_whole else None
