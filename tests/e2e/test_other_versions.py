"""Other versions of TensorFlow and Keras: real ones, and these with a private name changed throughout their source."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from processes import Command, run
from steps import stored_history

from stepkit.store.manager import find_checkpoint

RENAMING = """
import re, sys
from importlib.machinery import SourceFileLoader

names, get_code = re.compile(rb"\\b(%b)\\b" % sys.argv[1].encode()), SourceFileLoader.get_code

def renamed(loader, module):
    if module.startswith(("keras.", "tensorflow.")) and names.search(source := loader.get_data(loader.path)):
        return loader.source_to_code(names.sub(rb"\\1_anew", source), loader.path)
    return get_code(loader, module)

SourceFileLoader.get_code = renamed
from stepkit.cli.main import main
sys.exit(main(sys.argv[2:]))
"""

RECIPE = """
import keras, numpy as np, stepkit, tensorflow as tf
from keras import layers, optimizers

RULES = [optimizers.Adam, optimizers.AdamW, optimizers.Nadam, optimizers.Adafactor, optimizers.Lion, optimizers.Ftrl]
RULES += [optimizers.Adadelta, optimizers.Adagrad, optimizers.Adamax, optimizers.Lamb]
RULES += [
    lambda rate: optimizers.Adam(rate, amsgrad=True, use_ema=True, gradient_accumulation_steps=2),
    lambda rate: optimizers.RMSprop(rate, momentum=0.5, centered=True),
    lambda rate: optimizers.LossScaleOptimizer(optimizers.SGD(rate, momentum=0.5)),
]

class Step(stepkit.TrainStep):
    def __init__(self, count):
        super().__init__()
        hidden = [layers.Conv2D(2, 1), layers.LeakyReLU(), layers.BatchNormalization(), layers.Flatten()]
        self.body = keras.Sequential([keras.Input([2, 2, 1]), *hidden])
        self.heads = [keras.Sequential([layers.Dense(2), layers.Dense(2)]) for _ in range(count)]
        self.rules = [rule(0.01) for rule in RULES[:count]]
        self.sgd = optimizers.SGD(0.01)

    def train(self, x):
        updates = {f"loss{index}": pair for index, pair in enumerate(zip(self.heads, self.rules))}
        return stepkit.minimize(self.forward, x, updates | {"loss": (self.body, self.sgd)})

    def forward(self, x):
        features = self.body(x + self.rng.normal(tf.shape(x)), training=True)
        losses = {f"loss{index}": tf.square(head(features) - 1) for index, head in enumerate(self.heads)}
        return losses | {"loss": tf.square(features - tf.map_fn(tf.reduce_sum, x)[:, None])}

data = stepkit.Arrays(np.sin(np.arange(48, dtype="float32")).reshape(12, 2, 2, 1), 4)
recipe = stepkit.Recipe(lambda: Step(COUNT), data)
"""
OTHER_PYTHONS = list(filter(None, os.environ.get("STEPKIT_OTHER_PYTHONS", "").split(os.pathsep)))


def with_renamed(names, *flags):
    Path("recipe.py").write_text(RECIPE.replace("COUNT", "1"))
    done = run(sys.executable, "-c", RENAMING, names, "train", "recipe.py", *flags, check=False)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def assert_close_runs(first, second):
    for row, right in zip(stored_history(first), stored_history(second), strict=True):
        assert row == pytest.approx(right, rel=1e-4)
    ours, theirs = (find_checkpoint(Path(each))[1].values for each in (first, second))
    assert ours.keys() == theirs.keys()
    for key, parts in ours.items():
        np.testing.assert_allclose(parts[0], theirs[key][0], rtol=1e-3, atol=1e-5, err_msg=str(key))


def test_a_speed_up_turns_off_with_one_warning():
    code, said = with_renamed("_momentums|_update_input|_get_function", "--plan", "xla", "--run-dir", "slow")
    assert code == 0, said
    assert [said.count(f"without {each}") for each in ("the optimizers' fused", "fused LeakyReLUs", "XLA")] == [1, 1, 1]
    Command("train", "recipe.py", "--run-dir", "usual").ends_with(0)
    assert_close_runs("slow", "usual")


@pytest.mark.parametrize("name", ["_all_reduce_sum_gradients", "_moments"])
def test_what_correctness_needs_is_refused_with_the_fix(name):
    code, said = with_renamed(name, "--devices", "cpu:2")
    assert code == 2 and f"'{name}'" in said and "pip install" in said and "Traceback" not in said


@pytest.mark.skipif(not OTHER_PYTHONS, reason="needs STEPKIT_OTHER_PYTHONS, the environments that .ci/run makes")
def test_a_run_continues_under_each_other_set_of_versions_and_back():
    Path("recipe.py").write_text(RECIPE.replace("COUNT", "len(RULES)"))
    flags = ("train", "recipe.py", "--run-dir", "run", "--steps")
    Command(*flags, 2).ends_with(0)
    shutil.copytree("run", "unbroken")
    for index, python in enumerate(OTHER_PYTHONS):
        said = run(python, "-m", "stepkit", *flags, str(4 + index))
        assert "versions.keras" in said.stderr and "Resuming" in said.stdout
        assert json.loads(Path("run/run.json").read_text())["versions"]["tensorflow"] in said.stderr
    for name in ("run", "unbroken"):
        Command("train", "recipe.py", "--run-dir", name, "--epochs", 3).ends_with(0)
    assert_close_runs("run", "unbroken")
