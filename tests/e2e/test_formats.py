"""A run of each released format must load and continue. Never rewrite the runs in tests/formats."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from processes import Command
from steps import assert_same_run, assert_same_state, checkpoints, facts, stored_history

import stepkit
from stepkit.store.manager import find_checkpoint
from stepkit.store.metadata import FORMAT

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture(params=sorted(each.name for each in FORMATS.glob("[0-9]*")))
def expected(request):
    """What the release that wrote the run computed from it. The run is copied to `run`."""
    shutil.copytree(FORMATS / request.param / "run", "run")
    return json.loads((FORMATS / request.param / "expected.json").read_text())


def test_each_format_has_a_stored_run():
    stored = [facts(each)["format"] for each in sorted(FORMATS.glob("*/run"))]
    assert stored == list(range(1, FORMAT + 1)), "Run scripts/make_format_fixture.py."


@pytest.mark.parametrize("which", ["last", "best"])
def test_it_loads(expected, which):
    step = stepkit.load("run", which)
    assert step.iteration.numpy() == step.optimizer.iterations.numpy() == expected[which]["iteration"]
    assert step.lookup.get_vocabulary() == expected["vocabulary"]
    np.testing.assert_allclose(step.model(np.eye(3)), expected[which]["outputs"], atol=1e-6)


def test_it_continues_as_the_unbroken_run_did(expected):
    stored = stored_history("run")
    output = Command("train", "run/recipe.py", "--run-dir", "run", "--epochs", 3).ends_with(0)
    assert f"Resuming at step {expected['last']['iteration']}," in output and "did not come back" not in output
    assert "AutoGraph" not in output
    history = stored_history("run")
    assert history[: len(stored)] == stored and checkpoints("run")[-1] == history[-1]["iteration"]
    for row, right in zip(history, expected["history"], strict=True):
        assert row == pytest.approx(right, abs=1e-5)  # Another processor rounds otherwise.


def test_format_1_is_left_alone_until_a_save_and_keeps_its_bits_across_it():
    for name in ("run", "at_once"):
        shutil.copytree(FORMATS / "1" / "run", name)
    recipe = runpy.run_path("run/recipe.py")["recipe"]
    files = {each: each.read_bytes() for each in Path("run").rglob("*") if each.is_file() and each.name != "log.txt"}
    best = stepkit.load("run", "best", recipe=recipe)
    stepkit.train(recipe, run_dir="run", steps=7)
    assert {each: each.read_bytes() for each in files} == files and find_checkpoint(Path("run"))[1].state == {}

    stepkit.train(recipe, run_dir="run", steps=8)
    manifests = sorted(Path("run").glob("checkpoints/*/manifest.json"))
    assert [json.loads(each.read_text())["format"] for each in manifests] == [1, FORMAT]
    assert facts("run")["format"] == FORMAT
    assert_same_state(stepkit.load("run", "best", recipe=recipe), best)
    assert_same_run(*(stepkit.train(recipe, run_dir=name, epochs=3) for name in ("run", "at_once")))
