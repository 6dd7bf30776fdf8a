"""Twelve models in the style of keras.io run from one source under `Model.fit` and `stepkit.fit`."""

import functools
import shutil
from pathlib import Path

import pytest
from keras_examples import EXAMPLES, without_noise
from keras_models import assert_alike, assert_as_fit, trained_by
from steps import assert_same_state

import stepkit


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_trains_as_under_fit(name):
    with without_noise():
        assert_as_fit(EXAMPLES[name])


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_resumes_exactly_with_its_real_draws(name, capsys):
    def run(**options):
        return trained_by(functools.partial(stepkit.fit, **options), EXAMPLES[name])

    unbroken = run(run_dir="unbroken", save_every=1)
    shutil.copytree("unbroken", "run")
    for later in sorted(Path("run/checkpoints").iterdir())[-2:]:  # As if it was killed within its last epoch.
        shutil.rmtree(later)
    resumed = run(run_dir="run")
    assert_alike(resumed, unbroken, tolerance=0)
    assert_same_state(resumed[0], unbroken[0])
    assert "Resuming at step" in Path("run/log.txt").read_text() and capsys.readouterr().err == ""
