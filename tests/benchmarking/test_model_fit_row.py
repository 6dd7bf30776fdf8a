"""How `Model.fit` is fed and timed, and how a benchmark is shown."""

import io
import itertools

import numpy as np
import pytest
import tensorflow as tf
from rich.console import Console
from steps import mlp, points

import stepkit
from stepkit.benchmarking.measuring import model_fit
from stepkit.benchmarking.report import BenchReport
from stepkit.benchmarking.tables import with_prefix
from stepkit.compat.functions import shadowed


def test_fit_gets_the_data_as_its_users_would_pass_it():
    x, y = points(10), points(10, 1)
    given = model_fit.arguments_for(stepkit.Arrays((x, y), 4, shuffle=False, drop_remainder=True), None, 0)
    np.testing.assert_equal(given, {"x": x[:8], "y": y[:8], "batch_size": 4, "shuffle": False})
    np.testing.assert_equal(model_fit.arguments_for(stepkit.Arrays({"a": x}, 4), None, 0)["x"], {"a": x})
    dataset = tf.data.Dataset.from_tensors((x, y))
    for source in (dataset, stepkit.EachPass(lambda seed: dataset)):
        assert model_fit.arguments_for(source, None, 0)["x"] is dataset
    for source in ([x, 2 * x], stepkit.EachPass(lambda seed, step: iter([x, step * x]))):
        np.testing.assert_equal(list(itertools.islice(model_fit.arguments_for(source, 2, 0)["x"], 3)), [x, 2 * x, x])


def test_steps_are_counted_whatever_a_call_of_fit_runs(monkeypatch):
    def laps():
        while True:
            seen.append((yield 0))

    seen, ticks, model = [], itertools.count(), mlp(3)
    monkeypatch.setattr(model_fit, "time", type("Clock", (), {"perf_counter": ticks.__next__}))
    model.compile("sgd", "mse", steps_per_execution=3)
    watch = model_fit._Stopwatch(laps(), tf.Variable(0, dtype=tf.int64))
    with shadowed(model, {"train_step": watch.counting(model.train_step)}):
        model.fit(points(20), points(20), batch_size=4, epochs=3, verbose=0, callbacks=[watch])
    assert [2 * each.steps_per_second for each in seen[1:]] == [2, 3, 2, 3]  # A lap takes two ticks.
    assert [each.has_traced for each in seen] == [True, False, False, False, False]


@pytest.mark.parametrize(("count", "written"), [(0, "0"), (999, "999"), (999_600, "1 M"), (1.234e13, "12.3 T")])
def test_large_numbers_have_a_prefix(count, written):
    assert with_prefix(count) == written


@pytest.mark.parametrize(("width", "tables"), [(200, 2), (80, 7), (20, 16)])
def test_no_figure_is_cut_or_lost(width, tables):
    figures = {
        **{"error": None, "heat": 1, "steps_per_second": 123_456, "spread": 0.11, "examples_per_second": 123_456_789},
        **{"cached_gain": 1.01, "scaling_efficiency": 0.97, "compile_seconds": 754, "warmup_seconds": 1.5},
        **{"peak_host_bytes": 1.2e11, "peak_gpu_bytes": 7.9e10, "flops_per_step": 4.56e9, "flops_per_second": 5.63e14},
        "share_of_peak": 0.057,
        "time_shares": {"input": 0.155, "compute": 0.435, "all_reduce": 0.235, "optimizer": 0.175},
    }
    first = {"plan": "fused", "devices": "gpu:0", "precision": "float32", "threads": 1, "batch_size": 64}
    second = {"plan": "graph", "devices": "gpu:0,1", "precision": "mixed_bfloat16", "threads": 16, "batch_size": 1024}
    fit = {**first, "plan": "Model.fit", "devices": None, "error": "[red]<b>", "heat": 1}
    report = BenchReport(recipe="a", hardware={"cpu": "x", "cores": 2, "gpus": []}, fastest=0, flags="", profile=None)
    report.update(results=[first | figures, second | figures], model_fit=[fit])
    report.print_to(Console(file=(file := io.StringIO()), width=width))
    lines = file.getvalue().splitlines()
    rows = [line for line in lines if line.startswith("graph")]
    assert len(rows) == tables and max(map(len, rows)) <= max(width, 80)
    assert " ".join(word for row in rows for word in row.split()[5:]) == (
        "123,456 11% 123,456,789 1.01x 97% 12m34s 1.5s 120,000 79,000 4.56 G 563 T 5.7% 16% 42% 24% 18%"
    )
    assert "Model.fit, float32, 1, 64 failed: [red]<b>" in lines
    assert report._repr_html_().count("<table") == 2 and "<b>" not in report._repr_html_()
