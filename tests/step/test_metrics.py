"""What is logged, and how it is averaged."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from steps import Line, fit, floats, stored_history

import stepkit
from stepkit import Mean, StepkitError, Weighted

UNEVEN = [floats(1, 2, 3, 4), floats(10)]


def returning(logs):
    return type("Logging", (stepkit.TrainStep,), {"train": lambda self, x: logs(x)})


def test_each_kind_of_value_is_averaged_in_its_own_way(devices, plan):
    def logs(x):
        return {
            "elements": x,
            "mean": Mean(tf.reduce_mean(x)),
            "weighted": Weighted(tf.where(x > 2, x, np.nan), x > 2),
            "scalar": tf.reduce_mean(x),
            "nested": {"flags": x > 3, "number": 2},
            "half": tf.cast(x, tf.float16) * 6000,
            "nothing": None,
        }

    (row,) = fit(returning(logs), UNEVEN, devices=devices, plan=plan).history
    assert row == pytest.approx(
        {
            "epoch": 1,
            "iteration": 2,
            "elements": 4,
            "mean": 4,
            "weighted": 17 / 3,
            "scalar": (2.5 + 10) / 2 if devices == "cpu" else (1.5 + 3.5 + 10) / 3,
            "nested/flags": 0.4,
            "nested/number": 2,
            "half": 24000,
        }
    )


class Scoring(stepkit.TrainStep):
    def __init__(self):
        super().__init__()
        self.metrics = {
            "total": keras.metrics.Sum(name="another_name"),
            "mistakes": keras.metrics.FalsePositives(),
            "recall": keras.metrics.Recall(thresholds=[0.15, 0.35]),
            "split": Split(),
            "val_only": keras.metrics.Mean(),
            "f1": keras.metrics.F1Score(average="micro"),
        }

    def train(self, x):
        self.metrics["total"].update_state(x)
        self.metrics["split"].update_state(x)
        for name in ("mistakes", "recall"):
            self.metrics[name].update_state(tf.ones_like(x), x / 10)
        return {"total": self.metrics["total"].result()}

    def evaluate(self, x):
        self.metrics["total"].update_state(x)
        self.metrics["val_only"].update_state(x)
        self.metrics["f1"].update_state(tf.ones_like(x)[:, None], x[:, None])


class Split(keras.metrics.Sum):
    def result(self):
        return {"half": super().result() / 2, "double": super().result() * 2}


@pytest.mark.slow(every_version=True)
def test_keras_metrics_are_read_by_key_in_the_phase_that_updates_them_and_reset(devices, plan):
    for row in fit(Scoring, UNEVEN, eval_data=[floats(5, 7)], epochs=2, devices=devices, plan=plan).history:
        assert {name: row[name] for name in list(row)[2:]} == pytest.approx(
            {
                "total": 20,
                "mistakes": 0,
                "recall/0": 0.8,
                "recall/1": 0.4,
                "split/half": 10,
                "split/double": 40,
                "val_total": 12,
                "val_only": 6,
                "val_f1": 1,
            }
        )


def test_learning_rates_are_logged(devices, capsys):
    class Scheduled(Line):
        def __init__(self):
            super().__init__()
            self.steady = keras.optimizers.SGD(0.5)
            self.optimizer = keras.optimizers.SGD(keras.optimizers.schedules.PolynomialDecay(1.0, self.total_steps, 0))

    history = fit(Scheduled, UNEVEN, epochs=2, devices=devices).history
    assert [(row["optimizer_lr"], row["steady_lr"]) for row in history] == [(0.5, 0.5), (0, 0.5)]
    shown = capsys.readouterr().out
    assert "optimizer_lr 0.5" in shown and "steady_lr" not in shown


def test_nan_and_infinity_are_null_in_json_and_do_not_end_the_run():
    step = returning(lambda x: {"nan": x * np.nan, "inf": x * np.inf, "fine": x})
    fit(step, UNEVEN, steps=3, run_dir="run")
    run = fit(step, UNEVEN, epochs=2, run_dir="run")
    assert run.status == "finished" and all(math.isnan(row["nan"]) for row in run.history)
    assert stored_history("run")[1] == {"epoch": 2, "iteration": 4, "nan": None, "inf": None, "fine": 4}


@pytest.mark.parametrize(
    ("logs", "message"),
    [
        (lambda x: x, "Return a dict"),
        (lambda x: {"note": "text"}, "'note' holds string"),
        (lambda x: {"thing": object()}, "'thing' is an object"),
        (lambda x: {"epoch": x}, "Rename it"),
    ],
)
def test_what_cannot_be_logged_is_refused(logs, message):
    with pytest.raises(StepkitError, match=message):
        fit(returning(logs), UNEVEN)


def test_a_metric_of_ones_own_may_branch_on_a_tensor():
    class Large(keras.metrics.Sum):
        def update_state(self, x):
            if tf.reduce_max(x) > 5:
                self.total.assign_add(1)

    class Counting(stepkit.TrainStep):
        def __init__(self):
            super().__init__()
            self.large = Large()

        def train(self, x):
            self.large.update_state(x)

    assert fit(Counting, UNEVEN).history[0]["large"] == 1


def test_a_value_that_is_named_val_already_never_hides_another():
    step = type("Evaluating", (Line,), {"evaluate": lambda self, x: {"a": 1, "val_a": 2, "val_b": 3}})
    row = fit(step, UNEVEN, eval_data=UNEVEN).history[0]
    assert (row["val_a"], row["val_val_a"], row["val_b"]) == (1, 2, 3)
