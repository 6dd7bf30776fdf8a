"""A run of each released format must load and continue. Never rewrite the runs in tests/formats."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from processes import Command
from steps import checkpoints, stored_history

import stepkit
from stepkit.store.folder import FORMAT

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture(params=range(1, FORMAT + 1))
def expected(request):
    """What the release that wrote the run computed from it. The run is copied to `run`."""
    shutil.copytree(FORMATS / str(request.param) / "run", "run")
    return json.loads((FORMATS / str(request.param) / "expected.json").read_text())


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
