"""A run that the first release started, and that this tree continues."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from processes import ROOT, Command, run
from steps import stored_history

import stepkit

RELEASE = "2b774c8"

RECIPE = """
import keras, numpy as np, stepkit, tensorflow as tf
from keras import layers

class Step(stepkit.TrainStep):
    def __init__(self):
        super().__init__()
        hidden = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.3)]
        self.model = keras.Sequential([keras.Input([3]), *hidden, layers.Dense(1)])
        self.optimizer = keras.optimizers.Adam(0.01)

    def start_epoch(self, number):
        # At step 7 one layer has trained and is frozen, and one has never trained. The release has slots for both.
        self.model.layers[0].trainable, self.model.layers[3].trainable = number != 2, number == 3

    def train(self, x):
        return stepkit.minimize(self.forward, x + self.rng.normal(tf.shape(x)), {"loss": (self.model, self.optimizer)})

    def forward(self, x):
        return {"loss": tf.square(self.model(x, training=True)[:, 0] - tf.reduce_sum(x, 1))}

data = stepkit.Arrays(np.random.default_rng(0).normal(size=(20, 3)).astype("float32"), 4)
recipe = stepkit.Recipe(Step, data, options=stepkit.Options(plan="graph", threads=1))
"""

# The release reads its own weights, so the comparison rests on no checkpoint's keys.
WITH_THE_RELEASE = """
import sys
sys.path.insert(0, "release")
import json, numpy as np, stepkit
from stepkit.cli.main import main

assert main("train noisy.py --run-dir run --steps 7".split()) == 0
assert main("train noisy.py --run-dir unbroken --epochs 3".split()) == 0
np.savez("weights.npz", *stepkit.load("unbroken").model.get_weights())
print(json.dumps(stepkit.__file__))
"""


def unpack_the_release():
    archive = ["git", "-C", ROOT, "archive", "--output", Path("release.tar").absolute(), RELEASE]
    if not shutil.which("git") or run(*archive, check=False).returncode:
        pytest.skip(f"needs git, and the commit {RELEASE} in this checkout")
    Path("release").mkdir()
    run("tar", "-xf", "release.tar", "-C", "release")


def test_a_run_of_the_release_keeps_its_raw_draws():
    """They start over with each process, so the release's own resume is the measure."""
    unpack_the_release()
    Path("noisy.py").write_text(RECIPE.replace("self.rng.normal", "tf.random.normal"))
    train = "import sys; sys.path.insert(0, 'release'); from stepkit.cli.main import main; sys.exit(main(sys.argv[1:]))"
    run(sys.executable, "-c", train, "train", "noisy.py", "--run-dir", "run", "--steps", "7")
    shutil.copytree("run", "twin")
    run(sys.executable, "-c", train, "train", "noisy.py", "--run-dir", "twin", "--epochs", "3")
    output = Command("train", "noisy.py", "--run-dir", "run", "--epochs", 3).ends_with(0)
    assert "RandomStandardNormal" in output and stored_history("run") == stored_history("twin")


def test_it_ends_with_the_bits_of_a_run_that_the_release_trained_unbroken():
    unpack_the_release()
    Path("noisy.py").write_text(RECIPE)
    imported = json.loads(run(sys.executable, "-c", WITH_THE_RELEASE).stdout.splitlines()[-1])
    assert Path(imported).resolve().is_relative_to(Path("release").resolve())

    Command("train", "noisy.py", "--run-dir", "anew", "--epochs", 3).ends_with(0)
    assert stored_history("anew") == stored_history("unbroken")
    output = Command("train", "noisy.py", "--run-dir", "run", "--epochs", 3).ends_with(0)
    assert "Resuming at step 7," in output and "Warning" not in output
    assert stored_history("run") == stored_history("unbroken")
    with np.load("weights.npz") as right:
        weights = stepkit.load("run").model.get_weights()
        assert [each.tobytes() for each in weights] == [each.tobytes() for each in right.values()]


LOADING = """
class Noisy(keras.utils.PyDataset):
    num_batches, order = 5, np.arange(5)

    def __getitem__(self, index):
        return np.float32(self.order[index] / 5 + np.random.rand(4, 3))

    def on_epoch_end(self):
        self.order = np.random.permutation(self.order)

recipe = stepkit.Recipe(Step, Noisy, options=recipe.options)
"""


def test_python_data_has_the_releases_bits_and_jumps_after_one_replay():
    unpack_the_release()
    Path("noisy.py").write_text(RECIPE + LOADING)
    run(sys.executable, "-c", WITH_THE_RELEASE)
    recipe = runpy.run_path("noisy.py")["recipe"]
    assert "Replaying 7 batches" in Command("train", "noisy.py", "--run-dir", "run", "--steps", 12).ends_with(0)
    assert "Replaying" not in Command("train", "noisy.py", "--run-dir", "run", "--epochs", 3).ends_with(0)
    assert stored_history("run") == stored_history("unbroken") == stepkit.train(recipe, epochs=3).history
