"""The code in the docs runs, and their links and names are true."""

import dataclasses
import re
from pathlib import Path

import pytest
from PIL import Image
from processes import ROOT, Command
from steps import Line, assert_same_state, fit, floats, stored_history

import stepkit
from stepkit.driver.progress import Progress
from stepkit.driver.startup.building import BuildSettings
from stepkit.driver.startup.restoring import RestoreRecord
from stepkit.driver.step_runner import RunnerState

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def example_in(page):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return code


def test_the_recipe_in_the_readme_learns():
    Path("classifier.py").write_text(example_in("README.md"))
    command = re.search(r"`stepkit (train classifier\.py .*?)`", (ROOT / "README.md").read_text())[1]
    Command(*command.split()).ends_with(0)
    assert stored_history("runs/classifier")[-1]["val_accuracy"] > 0.7


def test_the_plain_object_learns():
    Path("plain.py").write_text(example_in("docs/steps.md"))
    Command("train", "plain.py", "--epochs", 10, "--devices", "cpu:2").ends_with(0)
    assert stored_history("runs/plain")[-1]["loss"] < 0.01


def test_the_port_from_fit_learns():
    Path("port.py").write_text(example_in("docs/moving.md"))
    Command("train", "port.py").ends_with(0)
    assert stored_history("runs/port")[-1]["val_accuracy"] > 0.9


def test_no_example_escapes_these_tests():
    pages = [page.name for page in PAGES if "```python" in page.read_text()]
    assert pages == [
        "README.md",
        "clusters.md",
        "data.md",
        "export.md",
        "fit.md",
        "moving.md",
        "quality.md",
        "restoring.md",
        "running.md",
        "steps.md",
    ]


def test_the_compiled_model_learns_and_its_script_can_run_again():
    first, again = {}, {}
    for names in (first, again):
        exec(example_in("docs/fit.md"), names)
    assert first["history"].history == again["history"].history and first["history"].history["val_accuracy"][-1] > 0.9
    assert_same_state(first["model"], again["model"])


def test_the_bandit_finds_its_arm():
    names = {}
    exec(example_in("docs/data.md"), names)
    assert names["run"].history[-1]["reward"] > 0.9


def test_the_fid_falls_as_the_blob_learns():
    names = {}
    exec(example_in("docs/quality.md"), names)
    assert names["run"].history[0]["val_fid"] > 1 and names["run"].history[-1]["val_fid"] < 0.05


def test_the_stateful_hook_remembers():
    names = {}
    exec(example_in("docs/restoring.md"), names)
    for epochs in (1, 2):
        run = fit(Line, [floats(1)], hooks=[names["WorstLoss"]()], epochs=epochs, run_dir="run")
    assert [(row["loss"], row["worst_loss"]) for row in run.history] == [(0, 0), (-1, 0)]


def test_the_hook_halves_the_rate():
    names = {}
    exec(example_in("docs/running.md"), names)
    worsening = type("Worsening", (Line,), {"evaluate": lambda self, x: {"loss": -self.w}})
    run = fit(worsening, [floats(1)], eval_data=[floats(1)], hooks=[names["halve_on_plateau"]], epochs=3)
    assert [row["optimizer_lr"] for row in run.history] == [1, 1, 0.5]


def test_own_rows_decodes_files():
    names = {}
    exec(example_in("docs/clusters.md"), names)
    for shade in (10, 20, 60):
        Image.new("L", (3, 5), shade).save(f"{shade}.png")
    assert fit(Line, names["photos"](["10.png", "20.png", "60.png"], 3)).step.w.numpy() == pytest.approx(-30, rel=1e-3)


@pytest.mark.parametrize(
    ("page", "fields_of"),
    [
        ("running.md", stepkit.Options),
        *(("format.md", each) for each in (Progress, BuildSettings, RestoreRecord, RunnerState)),
    ],
)
def test_every_field_is_documented(page, fields_of):
    text = (ROOT / "docs" / page).read_text()
    assert [field.name for field in dataclasses.fields(fields_of) if f"`{field.name}`" not in text] == []


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []
