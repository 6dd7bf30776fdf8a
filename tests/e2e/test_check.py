"""`stepkit check` on planted faults, and on their sound twins."""

import json
import sys
from pathlib import Path

import pytest
from checking import checked, findings_in
from processes import RECIPES, Command, run
from rich.console import Console

from stepkit.base.recipe_files import import_recipe
from stepkit.checking.checks.gpu import gpu_risks
from stepkit.checking.findings import CHECKS
from stepkit.checking.probe import Subject, probing
from stepkit.checking.report import CheckReport
from stepkit.checking.survey import Survey

# The check, the severity, and words of the message. Nothing else may be found.
PLANTED = {
    "sampled draws": ("resume", "fault", "UniformCandidateSampler", "self.rng"),
    "hook sets an attribute": ("resume", "fault", "Python attribute weight", "tf.Variable"),
    "hook keeps a list": ("resume", "fault", "net", "epoch.history"),
    "in epoch 5": ("resume", "fault", "another weight", ">= 3"),
    "unseeded data": ("resume", "fault", "training data does not repeat", "seed"),
    "unscaled": ("replicas", "fault", "net is 2 times", "compute_average_loss"),
    "unscaled penalty": ("replicas", "fault", "net", "scale_regularization_loss"),
    "coupled": ("replicas", "fault", "net", "stepkit.gather"),
    "mean of masked means": ("replicas", "fault", "net", "stepkit.Weighted"),
    "drifting": ("replicas", "fault", "centre drifts", "stepkit.gather"),
    "uneven, but never": ("replicas", "warning", "uneven shares", "net"),
    "uneven at the end": ("replicas", "fault", "uneven shares", "batches of 5"),
    "fixed batch size": ("replicas", "fault", "On two replicas the step fails", "planted.py, line"),
    "numpy draw": ("frozen", "fault", "np.random", "self.rng"),
    "coin": ("frozen", "fault", "random module"),
    "attribute counter": ("frozen", "fault", "attribute calls", "tf.Variable"),
    "global counter": ("frozen", "fault", "global counter", "self.iteration"),
    "forgotten": ("learning", "fault", "'other' never changes"),
    "cut off": ("learning", "fault", "'other' gets no gradient", "stop_gradient"),
    "wholly cut off": ("runs", "fault", "no gradient for net"),
    "no rate": ("learning", "fault", "'net' never changes", "learning rate"),
    "idle optimizer": ("learning", "fault", "'spare' is never applied"),
    "stuck counter": ("learning", "fault", "iteration does not advance"),
    "never in training": ("learning", "fault", "'net'", "training=True", "--silence training-mode"),
    "broadcast": ("learning", "fault", "planted.py, line", "(8, 1) meets one of shape (8,)", "--silence broadcast"),
    "log": ("finite", "fault", "'loss'", "NaN is Log at planted.py, line"),
    "root of zero": ("finite", "fault", "net/", "in the gradient of Sqrt"),
    "gap in the data": ("finite", "fault", "The batch itself"),
    "evaluates in training mode": ("evaluation", "fault", "moving_mean", "training=False"),
    "leak": ("evaluation", "fault", "4 of 10 evaluation examples"),
    "split after a shuffle": ("evaluation", "fault", "also in the training data"),
    "annealed": ("retracing", "fault", "changes weight", "tf.Variable"),
    "data traces": ("retracing", "fault", "shifted"),
    "int32 counter": ("gpu", "warning", "iteration is an int32"),
    "nearest": ("gpu", "warning", "ResizeNearestNeighborGrad", "bilinear"),
    "int32 all-reduce": ("gpu", "warning", "all-reduces int32"),
    "branch on the counter": ("gpu", "warning", "self.every"),
    "numpy in the graph": ("runs", "fault", "AttributeError at planted.py, line", "'numpy'"),
}
SOUND = [
    *("plain", "raw draws", "own draws", "hook assigns", "from epoch 5", "gathered", "weighted"),
    "gathered statistic",
    *("draws in pieces", "frozen on purpose", "moving average", "rare update", "later stage", "harmless infinity"),
    *("evaluated", "few possible examples", "annealed variable", "data traced once", "bilinear"),
]


def recipe_file(case):
    path = Path("planted.py")
    path.write_text(f"{(RECIPES / 'planted.py').read_text()}\nrecipe = recipe_for({case!r})\n")
    return path.absolute()


@pytest.mark.parametrize("case", PLANTED)
def test_a_planted_fault_is_named_with_its_fix(case):
    check, severity, *words = PLANTED[case]
    findings = findings_in(checked(recipe_file(case)))
    assert [each[:2] for each in findings] == [(check, severity)], findings
    assert [each for each in words if each not in findings[0][2]] == [], findings


@pytest.mark.parametrize("case", SOUND)
def test_a_sound_twin_passes(case):
    results = checked(recipe_file(case))
    assert findings_in(results) == []
    assert {each["name"] for each in results if each["status"] != "ok"} <= {"evaluation"}


@pytest.mark.parametrize(
    ("case", "check", "reason"),
    [
        ("plain", "evaluation", "no eval_data"),
        ("coin", "replicas", "any two replicas differ"),
        ("numpy in the graph", "gpu", "keeps this check from running"),
    ],
)
def test_a_skipped_check_says_why(case, check, reason, capsys):
    results = checked(recipe_file(case))
    reasons = {each["name"]: each["reason"] for each in results if "reason" in each}
    assert list(reasons) == [each["name"] for each in results if each["status"] == "skipped"]
    CheckReport(checks=results).print_to(Console(width=200))
    assert reason in reasons[check] and f"{CHECKS[check]}\n           {reasons[check]}\n" in capsys.readouterr().out


@pytest.mark.parametrize("case", ["never in training", "idle optimizer"])
def test_a_silenced_mistake_is_no_fault(case):
    path = recipe_file(case)
    path.write_text(path.read_text().replace("Options(epochs=30)", 'Options(epochs=30, silence="all")'))
    assert findings_in(checked(path)) == []


@pytest.mark.parametrize(("case", "count"), [("penalised cudnn", 1), ("penalised rnn", 0)])
def test_a_gradient_penalty_on_cudnn_gets_a_warning(case, count):
    recipe = import_recipe(recipe_file(case))
    subject = Subject(recipe, Survey(recipe, "data"), None)
    with probing(subject) as probe:
        messages = [each.message for each in gpu_risks(probe, subject)]
    assert len(messages) == count and all("second derivative" in each for each in messages)


def test_the_command_prints_a_line_a_check_and_leaves_nothing_behind():
    lines = Command("check", recipe_file("evaluated"), "--run-dir", "mine").ends_with(0).splitlines()
    assert lines == [*(f"ok       {title}" for title in CHECKS.values()), "Found nothing wrong."]
    assert [each.name for each in Path().iterdir() if not each.name.startswith("output-")] == ["planted.py"]


def test_the_resume_has_a_process_of_its_own_and_json_tells_the_fault():
    report = json.loads(Command("check", recipe_file("data in a set's order"), "--json").ends_with(1))
    assert report["ok"] is False and [each["name"] for each in report["checks"]] == list(CHECKS)
    ((check, severity, message),) = findings_in(report["checks"])
    assert (check, severity) == ("resume", "fault") and "does not repeat" in message


def test_bad_input_is_no_fault_of_the_step_and_a_crash_is():
    assert "nowhere" in Command("check", "gan", "--data", "nowhere").ends_with(2)
    Path("crash.py").write_text("import os, stepkit\nrecipe = stepkit.Recipe(lambda: os.abort(), [[1.0]])")
    output = Command("check", "crash.py").ends_with(1)
    assert "SIGABRT" in output and "Traceback" not in output and "Found 1 fault." in output


SCRIPT = """
import importlib.util, json, sys
import numpy as np, stepkit, tensorflow as tf

print("begun")
spec = importlib.util.spec_from_file_location("by_path", sys.argv[1])
spec.loader.exec_module(by_path := sys.modules.setdefault("by_path", importlib.util.module_from_spec(spec)))
noise = np.random.default_rng(0)

class Noisy(by_path.Line):
    def forward(self, x):
        scaled = lambda: 2 * x if tf.reduce_sum(x) > 9 else x
        return super().forward(scaled() * noise.normal())

print(json.dumps(stepkit.check(stepkit.Recipe(Noisy, [np.ones(2, "float32")]))))
"""


def test_a_script_with_no_main_guard_checks_classes_that_no_child_can_import():
    Path("script.py").write_text(SCRIPT)
    begun, printed = run(sys.executable, "script.py", RECIPES.with_name("steps.py")).stdout.splitlines()
    report = json.loads(printed)
    ((check, _, message),) = findings_in(report["checks"])
    assert (begun, report["recipe"], report["ok"], check) == ("begun", "Noisy", False, "frozen")
    assert "the Python generator noise" in message


def test_dropout_and_noise_are_no_fault_on_two_replicas():
    assert "Found nothing wrong." in Command("check", RECIPES / "small.py").ends_with(0)
