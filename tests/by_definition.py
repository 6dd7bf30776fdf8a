"""The measures of sample quality, by other routes than stepkit's, and a step that logs them."""

from fractions import Fraction

import numpy as np
import pytest
import tensorflow as tf
from steps import Line, fit

import stepkit
from stepkit.metrics import FID, KID, Precision, Recall


def fid(real, generated):
    """From the centred samples themselves, with no covariance and no root of a matrix."""
    a, b = ((each - each.mean(0)) / np.sqrt(len(each) - 1) for each in (real, generated))
    gap = real.mean(0) - generated.mean(0)
    return gap @ gap + np.sum(a * a) + np.sum(b * b) - 2 * np.linalg.norm(a @ b.T, "nuc")


def kid(real, generated):
    """In exact fractions."""
    a, b = (np.vectorize(Fraction, "O")(each) for each in (real, generated))
    aa, bb, ab = ((x @ y.T / a.shape[1] + 1) ** 3 for x, y in ((a, a), (b, b), (a, b)))
    return float(sum((k.sum() - k.trace()) / (k.size - len(k)) for k in (aa, bb)) - 2 * ab.sum() / ab.size)


def precision(real, generated, k=3):
    radii = [sorted(np.linalg.norm(real - each, axis=1))[k] for each in real]
    return np.mean([any(np.linalg.norm(real - each, axis=1) <= radii) for each in generated])


def recall(real, generated, k=3):
    return precision(generated, real, k)


DEFINITIONS = {FID: fid, KID: kid, Precision: precision, Recall: recall}


def sets(count=21, width=3, other_count=None):
    draws = np.random.default_rng(0)
    return draws.normal(size=(count, width)), draws.normal(0.7, 1.5, size=(other_count or count, width))


def flat(x):
    return tf.reshape(x, [tf.shape(x)[0], -1])  # It fails on an empty batch.


class Judged(Line):
    def __init__(self):
        super().__init__()
        self.fid, self.kid, self.precision, self.recall = (kind(flat) for kind in DEFINITIONS)

    def evaluate(self, batch):
        for metric in self.metrics.values():
            metric.update_state(*batch)


def assert_a_step_logs_them(**options):
    """On two replicas the shares are of 3 and 2, and at last of 1 and 0."""
    pairs = stepkit.Arrays(sets(), 5, shuffle=False)
    history = fit(Judged, [np.ones(2, np.float32)], eval_data=pairs, epochs=2, **options).history
    expected = {f"val_{each.__name__}": each(*sets()) for each in DEFINITIONS.values()}
    for row in history:
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-9) and "fid" not in row


def on_a_worker():
    assert_a_step_logs_them(run_dir="run")
    assert_a_step_logs_them(plan="eager")
