"""The data of a step that makes its own: every batch is None."""

import tensorflow as tf

from stepkit.data.batches import DeviceFeed, StackedFeed
from stepkit.data.passes import Pass


class NoData:
    """What a recipe's `data=None` stands for."""


class NoDataPass(Pass):
    endless = True
    fits_on_device = True
    skips_freely = True

    @property
    def ended(self) -> bool:
        return False

    def peek(self) -> None:
        return None

    def feed(self, limit: int) -> StackedFeed:
        return StackedFeed(None, [], limit)

    def device_feed(self, limit: int) -> DeviceFeed:
        return DeviceFeed(None, [], tf.zeros([1, 1], tf.int32), 0, limit)

    def skip(self, limit: int) -> int:
        return limit

    def stand_in(self) -> NoData:
        return NoData()
