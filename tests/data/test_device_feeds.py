"""On a CPU, the plan `fused` reads large arrays a few steps at a time."""

import numpy as np
import pytest
import tensorflow as tf
from steps import assert_same_run, fit, line_with, points

import stepkit
from stepkit.data import device_feeds
from stepkit.data.sources import arrays
from stepkit.data.stream import Stream


def in_windows_of_three_steps(monkeypatch):
    monkeypatch.setattr(device_feeds, "_SMALL_BYTES", 0)
    monkeypatch.setattr(arrays, "FEED_BYTES", 3 * 4 * 13)


def source():
    x = np.asfortranarray(points(34))
    return stepkit.Arrays((x, x[:, 0] > 0), 4)


def test_a_feed_holds_only_its_own_rows_and_always_has_one_shape(monkeypatch):
    in_windows_of_three_steps(monkeypatch)
    one = arrays.ArraysPass(source(), seed=0)
    for one.offset, limit, steps in [(0, 100, 3), (3, 1, 1), (6, 100, 2)]:
        feed = one.device_feed(limit)
        assert feed.steps == steps and [len(each) for each in feed.arrays] == [12, 12]
        np.testing.assert_array_equal(feed.arrays[0].numpy()[feed.order[feed.first]], one.peek()[0])


@pytest.mark.slow
def test_the_bits_are_those_of_a_whole_copy(monkeypatch):
    def forward(self, batch):
        return {"loss": stepkit.Weighted(0.1 * (self.w - batch[0]) ** 2, batch[1])}

    step = line_with(forward)
    whole = fit(step, source(), epochs=2, plan="fused")
    in_windows_of_three_steps(monkeypatch)
    assert_same_run(fit(step, source(), epochs=2, plan="fused"), whole)


def test_arrays_of_python_strings_train():
    texts = np.array(["a", "bb"] * 16, object)  # As a column of pandas is.
    step = line_with(lambda self, x: {"loss": self.w * tf.cast(tf.strings.length(x), tf.float32)})
    assert fit(step, stepkit.Arrays(texts, 2, shuffle=False), epochs=2).step.w.numpy() == -48


def test_the_stand_in_for_long_strings_is_small():
    batch = np.array([bytes([65 + each]) * 10_000 for each in range(4)], object)
    feed = Stream([batch], 0, for_training=True).stand_in().current.feed(1)
    assert int(tf.reduce_sum(tf.cast(tf.strings.length(feed.stacks[0]), tf.int64))) < 2**24
