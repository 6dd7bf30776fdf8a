"""`watch` logs what the optimizers do, and changes no bit."""

import tempfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from mistaken import counting_in_python
from steps import Half, Line, Plain, TinyGAN, assert_same_run, assert_same_state, fit, floats, mlp, points
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stepkit
from stepkit.report.histograms import histogram_of
from stepkit.report.tensorboard import stored_scalars

slow = pytest.mark.slow
WATCHED = ("_grad_norm", "_update_ratio", "_weight_norm")


def watched(row, name="optimizer"):
    return [row[name + each] for each in WATCHED]


def assert_same_but_for_watching(first, second):
    assert_same_state(first.step, second.step)
    assert [{name: row[name] for name in row if not name.endswith(WATCHED)} for row in first.history] == second.history


def line_by(optimizer):
    def make():
        line = Line()
        line.optimizer = optimizer()
        return line

    return make


@pytest.mark.parametrize(
    "options",
    [{"plan": "graph"}, {"plan": "eager"}, {"devices": "cpu:2"}, pytest.param({"plan": "fused"}, marks=slow)],
    ids=str,
)
def test_the_values_are_the_means_over_each_epoch(options, capsys):
    """The gradients are 2 and 6, so the weight goes -2, -8, -10, -16."""
    data = stepkit.Arrays(floats(1, 3, 5, 7), 2, shuffle=False)
    first, second = fit(Line, data, epochs=2, watch=True, run_dir="run", **options).history
    assert watched(first) == pytest.approx([4, (2 / 2 + 6 / 8) / 2, 8])
    assert watched(second) == pytest.approx([4, (2 / 10 + 6 / 16) / 2, 16])
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (lambda: keras.optimizers.SGD(1.0, clipnorm=1.0), [4, (1 + 1 / 2) / 2, 2]),
        (lambda: keras.optimizers.SGD(1.0, loss_scale_factor=8.0), [4, (1 + 6 / 8) / 2, 8]),
        (lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0)), [4, (1 + 6 / 8) / 2, 8]),
        (lambda: keras.optimizers.SGD(1.0, gradient_accumulation_steps=2), [4, 1, 4]),
    ],
)
def test_the_gradient_is_unscaled_and_not_yet_clipped(optimizer, expected):
    (row,) = fit(line_by(optimizer), [floats(2), floats(6)], watch=True).history
    assert watched(row) == pytest.approx(expected) and sum(name.endswith(WATCHED) for name in row) == 3


def test_updates_that_float16_skips_do_not_count():
    (row,) = fit(Half, [floats(4)] * 3, precision="mixed_float16", watch=True).history
    assert row["optimizer_skipped_steps"] == 2 and watched(row) == [4, 1, 4]


def test_sparse_gradients_in_a_loop_of_the_step():
    class Looping(Line):
        def __init__(self):
            super().__init__()
            self.w = tf.Variable(tf.zeros([4]))
            self.optimizer.build([self.w])

        def train(self, ids):
            for _ in tf.range(2):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum(tf.gather(self.w, ids))
                self.optimizer.apply(tape.gradient(loss, [self.w]))

    (row,) = fit(Looping, [np.array([1, 1, 3])], watch=True).history
    assert watched(row) == pytest.approx([5**0.5, (1 + 1 / 2) / 2, 2 * 5**0.5])


@slow
@pytest.mark.parametrize("options", [{"plan": "graph"}, {"plan": "fused"}], ids=str)
def test_it_changes_no_bit_of_a_gan(options):
    data = stepkit.Arrays(points(200), 4)
    with_it, without = (fit(TinyGAN, data, epochs=3, watch=each, **options) for each in (True, False))
    assert_same_but_for_watching(with_it, without)
    assert all(min(watched(row, name)) > 0 for row in with_it.history for name in ("g_optimizer", "d_optimizer"))


@pytest.mark.parametrize("options", [{"plan": "eager"}, pytest.param({"devices": "cpu:2"}, marks=slow)], ids=str)
def test_it_changes_no_bit_of_an_own_tape(options):
    data = stepkit.Arrays(points(), 4)
    with_it, without = (fit(Plain, data, watch=each, **options) for each in (True, False))
    assert_same_but_for_watching(with_it, without)
    assert min(watched(with_it.history[0], "sgd")) > 0


@slow
def test_it_changes_no_bit_of_fit_and_reaches_the_records(tmp_path):
    def trained(**options):
        keras.utils.set_random_seed(0)
        model = mlp(4, 1)
        model.compile("rmsprop", "mse", metrics=["mae"])
        return model, stepkit.fit(model, points(), points()[:, :1], batch_size=8, epochs=2, **options).history

    (model, history), (other, its_history) = trained(watch=True, run_dir="run"), trained()
    assert_same_state(model, other)
    assert history == its_history
    norm = np.sqrt(sum(np.square(each).sum() for each in model.get_weights()))
    assert watched(stored_scalars(tmp_path / "run/tensorboard")[6])[2] == pytest.approx(norm)


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("plan", ["graph", pytest.param("xla", marks=slow)])
def test_a_resume_within_an_epoch_logs_the_same(plan):
    def run(steps, run_dir):
        return fit(Line, stepkit.Arrays(points(30)[:, 0], 1), steps=steps, run_dir=run_dir, watch=True, plan=plan)

    for steps in (7, 40):
        run(steps, "broken")
    assert_same_run(run(90, "broken"), run(90, "whole"))


@pytest.mark.slow(every_version=True)
def test_it_may_be_switched_at_a_resume(capsys):
    data = stepkit.Arrays(points(4)[:, 0], 1)
    for steps, watch in ((5, False), (10, True), (12, False)):
        run = fit(Line, data, steps=steps, watch=watch, run_dir="run")
    assert ["optimizer_grad_norm" in row for row in run.history] == [False, True, False]
    assert_same_but_for_watching(run, fit(Line, data, steps=12))
    assert "Warning" not in capsys.readouterr().err


def test_tensorboard_reads_the_histograms():
    run = fit(Plain, [points(4)] * 2, epochs=2, watch=True, log_every=1, run_dir="run")
    board = EventAccumulator("run/tensorboard", size_guidance={"histograms": 0}).Reload()
    assert [each.step for each in board.Scalars("sgd_grad_norm")] == [1, 2, 3, 4]
    first, last = board.Histograms("weights/a/dense/kernel")
    kernel, drawn = run.step.models["a"].get_weights()[0], last.histogram_value
    assert (first.step, last.step, drawn.min, drawn.max) == (2, 4, kernel.min(), kernel.max())
    assert drawn.bucket == np.histogram(kernel, 30)[0].tolist()
    tags = [each for each in board.Tags()["histograms"] if each.startswith("gradients/")]
    squares = sum(board.Histograms(each)[0].histogram_value.sum_squares for each in tags)
    one, mean = (each.value for each in board.Scalars("sgd_grad_norm")[:2])
    assert len(tags) == 6 and squares**0.5 == pytest.approx(2 * mean - one, rel=1e-5)


def test_histograms_of_odd_arrays():
    assert histogram_of(floats(np.nan)) is None and histogram_of(floats()) is None
    assert list(histogram_of(floats(2, 2, -np.inf)).bucket) == [2]
    columns = histogram_of(np.tile(floats(0, 1), 2**17))
    assert columns.num == 2**18 and [columns.bucket[0], columns.bucket[-1]] == pytest.approx([2**17] * 2, rel=1e-3)


@pytest.mark.slow(every_version=True)
def test_watch_under_xla_does_not_write_the_weights_to_disk_for_each_measured_step(monkeypatch):
    class Wide(Line):
        def __init__(self):
            super().__init__()
            self.w = tf.Variable(tf.zeros([2**17]))

        def forward(self, x):
            return {"loss": tf.reduce_mean(self.w) * x}

    opened, original = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda *a, **k: opened.append(1) or original(*a, **k))
    counts = []
    for steps in (2, 20):
        opened.clear()
        fit(Wide, stepkit.Arrays(points(steps)[:, 0], 1), plan="xla", watch=True)
        counts.append(len(opened))
    assert counts[0] == counts[1] > 0  # For the rehearsals.


@slow
def test_watch_under_xla_on_two_replicas():
    data = stepkit.Arrays(points(), 4)
    with_it, without = (fit(TinyGAN, data, plan="xla", devices="cpu:2", watch=each) for each in (True, False))
    assert_same_state(with_it.step, without.step)
    assert with_it.history[0]["d_optimizer_update_ratio"] > 0


@pytest.mark.slow(every_version=True)
@pytest.mark.parametrize("plan", ["graph", pytest.param("xla", marks=slow)])
def test_it_changes_no_bit_of_a_step_that_counts_in_python(plan):
    data = stepkit.Arrays((points(12), points(12)[:, 0]), 8)  # The short batch is traced later.
    with_it, without = (fit(counting_in_python(1), data, plan=plan, watch=each).step for each in (True, False))
    assert_same_state(with_it, without)
    assert with_it.n == without.n
