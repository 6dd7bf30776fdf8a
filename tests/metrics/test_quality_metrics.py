"""FID, KID, precision and recall against their definitions: alone, in a step, and in a Keras model."""

import by_definition
import keras
import numpy as np
import pytest
import tensorflow as tf
from by_definition import DEFINITIONS, Judged, assert_a_step_logs_them, flat, sets
from steps import Line, assert_same_run, fit, floats, mlp

import stepkit
from stepkit import StepkitError
from stepkit.metrics import FID, KID, Precision, distances


def in_a_plane(each):
    return each[:, :2] @ np.arange(10.0).reshape(2, 5)


CASES = {
    "plain": sets(30, 4, 23),
    "fewer samples than features": sets(5, 24, 7),
    "singular": tuple(map(in_a_plane, sets())),
    "large means": tuple(each + 1e6 for each in sets()),
    "small spread": tuple(each * 1e-5 + 1 for each in sets()),
    "collapsed": (sets()[0], np.tile(sets()[0][:1], (9, 1))),
    "ties": tuple(each.round() for each in sets()),
    "float16": tuple((200 * each).astype(np.float16) for each in sets()),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", DEFINITIONS)
def test_it_is_as_defined_however_the_sets_are_cut(kind, case, monkeypatch):
    monkeypatch.setattr(distances, "_BLOCK", 100)
    metric = kind(flat)
    metric.update_state(*sets(4, 9))
    metric.reset_state()
    for real, generated in zip(*(np.split(each, [0, 1, 4, 4]) for each in CASES[case]), strict=True):
        metric.update_state(real, generated)
    expected = DEFINITIONS[kind](*(each.astype(np.float64) for each in CASES[case]))
    assert float(metric.result()) == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("kind", [FID, KID])
def test_it_works_inside_one_graph(kind):
    metric = kind(flat)

    @tf.function
    def score(real, generated):
        metric.reset_state()
        metric.update_state(real[:8], generated[:3])
        metric.update_state(real[8:], generated[3:])
        return metric.result()

    assert [float(score(*sets())) for _ in range(2)] == pytest.approx([DEFINITIONS[kind](*sets())] * 2)


@pytest.mark.slow(every_version=True)
def test_a_step_logs_them_with_the_extractors_name(devices, plan, capsys):
    assert_a_step_logs_them(devices=devices, plan=plan)
    said = capsys.readouterr()
    assert said.out.count("val_fid in flat features") == 2 and said.err.count("too few samples") == 4


@pytest.mark.slow
def test_workers_get_the_same_figures(cluster):
    for worker in cluster.start(by_definition.on_a_worker):
        worker.ends_with(0)


class JudgedInTraining(Line):
    def __init__(self):
        super().__init__()
        self.fid, self.kid = FID(flat), KID(flat)

    train = Judged.evaluate


@pytest.mark.slow
def test_in_training_it_resumes_within_an_epoch_on_any_devices():
    data = stepkit.Arrays(sets(), 5)
    unbroken = fit(JudgedInTraining, data, epochs=1)
    fit(JudgedInTraining, data, steps=2, run_dir="run", devices="cpu:2")
    assert_same_run(fit(JudgedInTraining, data, steps=5, run_dir="run"), unbroken)
    assert unbroken.history[0]["fid"] == pytest.approx(by_definition.fid(*sets()))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [FID, KID])
def test_xla_refuses_it_and_gives_no_wrong_figure(kind):
    metric = kind(flat)
    with pytest.raises(tf.errors.OpError):
        tf.function(metric.update_state, jit_compile=True)(*sets())


@pytest.mark.slow
def test_a_compiled_model_takes_it(devices, capsys):
    def make():
        model = mlp(3)
        model.compile(keras.optimizers.SGD(0.0), "mse", metrics=[FID(flat)])
        return model

    real, x = (each.astype(np.float32) for each in sets())
    run = fit(make, stepkit.Arrays((x, real), 5), eval_data=stepkit.Arrays((x, real), 5), devices=devices)
    expected = by_definition.fid(real.astype(np.float64), np.float64(run.step(x)))
    assert [run.history[0][name] for name in ("fid", "val_fid")] == pytest.approx([expected] * 2, rel=1e-5)
    assert "val_fid in flat features" in capsys.readouterr().out


@pytest.mark.parametrize("kind", [FID, Precision])
@pytest.mark.parametrize(
    "source",
    [
        lambda real: real,
        lambda real: stepkit.Arrays((real, np.arange(len(real))), 32),
        lambda real: tf.data.Dataset.from_tensor_slices(real).batch(32),
        lambda real: iter(np.array_split(real, 3)),
    ],
)
def test_a_real_set_is_read_once_and_outlasts_a_reset(kind, source):
    (real, generated), rows = sets(70), []
    metric = kind(lambda x: rows.append(len(x)) or x, real=source(real))
    for ignored in (None, generated):
        metric.update_state(ignored, generated)
        assert float(metric.result()) == pytest.approx(DEFINITIONS[kind](real, generated))
        metric.reset_state()
    assert sum(rows) == 3 * 70


def test_a_real_set_works_in_a_step(devices):
    real, generated = sets()

    class Step(Line):
        def __init__(self):
            super().__init__()
            self.fid = FID(flat, real=real)

        def evaluate(self, batch):
            self.fid.update_state(generated=batch)

    run = fit(Step, [floats(1, 2)], eval_data=stepkit.Arrays(generated, 5), devices=devices, epochs=2)
    assert [row["val_fid"] for row in run.history] == pytest.approx([by_definition.fid(real, generated)] * 2)


@pytest.mark.parametrize(("count", "width", "warns"), [(99, 2, True), (120, 120, True), (121, 120, False)])
def test_too_few_samples_warn_once(count, width, warns, caplog):
    metric = FID(flat)
    metric.result()
    metric.update_state(*sets(300, width, count))
    metric.result(), metric.result()
    assert caplog.text.count(f"FID (flat) has too few samples to be trusted: 300 real and {count} generated") == warns


@pytest.mark.parametrize("kind", DEFINITIONS)
def test_with_nothing_to_go_by_it_is_nan_and_so_never_the_best(kind):
    real, generated = sets()
    for batch in (None, generated[:1], generated * np.nan, generated * np.inf):
        metric = kind(flat)
        metric.update_state(real, batch)
        assert np.isnan(metric.result())


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda: FID(flat).update_state(np.ones([4, 1]), np.ones([4, 3])), "one shape"),
        (lambda: FID(flat, real=np.ones([1, 3])), "too small"),
        (lambda: FID(flat, real=tf.data.Dataset.range(4).batch(2).repeat()), "endless"),
        (lambda: FID(flat, real=[{"x": np.ones([4, 3])}]), "dicts"),
        (lambda: FID(flat).update_state(*sets(), sample_weight=np.ones(21)), "sample_weight"),
        (lambda: Precision(flat, k=0), "k is 0"),
    ],
)
def test_bad_input_is_named(use, cause):
    with pytest.raises(StepkitError, match=cause):
        use()


@pytest.mark.slow
def test_one_from_outside_the_devices_is_refused():
    outsider = FID(flat)
    step = type("Step", (Line,), {"evaluate": lambda self, batch: outsider.update_state(*batch)})
    with pytest.raises(StepkitError, match="made for one device"):
        fit(step, [floats(1, 2)], eval_data=stepkit.Arrays(sets(), 5), devices="cpu:2")
