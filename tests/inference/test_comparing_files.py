"""When a converted file counts as giving the outputs of its model."""

import numpy as np
import pytest

from stepkit.inference.exporting.converters.comparing import Mismatch, compare
from stepkit.inference.exporting.converters.trials import Trial


def compared(model, file, calls=1):
    rng = np.random.default_rng(0)
    trial = Trial({}, [{"y": np.asarray(model(rng))} for _ in range(calls)])
    return compare(lambda _: {"y": np.asarray(file(rng))}, [trial])


@pytest.mark.parametrize("scale", [1e-2, 1, 1e6])
def test_rounding_passes_at_any_scale_and_a_hundredth_does_not(scale):
    values = scale * np.array([0, 1.0, -2])
    assert compared(lambda _: values, lambda _: values + 1e-5 * scale) == (pytest.approx(1e-5 * scale), False)
    for wrong in (1.01 * values, values * [np.nan, 1, 1], values[None]):
        with pytest.raises(Mismatch):
            compared(lambda _: values, lambda _, wrong=wrong: wrong)


def test_whole_numbers_and_texts_must_be_equal():
    assert compared(lambda _: np.array([b"a"], object), lambda _: np.array(["a"], object)) == (0, False)
    for model, file in [([50_000], [50_001]), (np.array([b"a"], object), np.array(["b"], object))]:
        with pytest.raises(Mismatch):
            compared(lambda _, model=model: model, lambda _, file=file: file)


@pytest.mark.parametrize("size", [1, 100])
def test_random_outputs_need_the_same_mean_and_spread(size):
    def normal(mean, spread):
        return lambda rng: rng.normal(mean, spread, size)

    assert compared(normal(0, 1), normal(0, 1), 200) == (None, True)
    for file, message in [(normal(1, 1), "mean"), (normal(0, 2.5), "spread"), (normal(0, 0), "spread")]:
        with pytest.raises(Mismatch, match=f"the {message} of 'y' over 200 random draws"):
            compared(normal(0, 1), file, 200)
