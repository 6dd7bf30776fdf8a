"""What `predict` and `export` write, what they leave alone, and output into a closed pipe."""

import csv
import os
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from processes import Command
from steps import fit

import stepkit
from stepkit.cli.main import main

RECIPE = """
import dataclasses, keras, numpy as np, stepkit, tensorflow as tf

@dataclasses.dataclass
class Config:
    data: str = "x.npz"

class Step(stepkit.TrainStep):
    def __init__(self):
        super().__init__()
        self.model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, None, False, "zeros")])
        self.optimizer = keras.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5)
        self.other = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])

    def train(self, x):
        return stepkit.minimize(self.evaluate, x, {"loss": (self.model, self.optimizer)})

    def evaluate(self, x):
        return {"loss": self.model(x)[:, 0]}

    def predict(self, x):
        return {"x": x, "text": tf.fill(tf.shape(x)[:1], 'é, "b"')}

data = lambda config: stepkit.Arrays(np.load(config.data)["x"], 2)
recipe = stepkit.Recipe(lambda config: Step(), data, Config(), data, options=stepkit.Options(epochs=2, plan="graph"))
"""


def in_turn(*commands):
    """For one child process: each command with the exit code that it must give."""
    for words, code in commands:
        assert main(words.split()) == code, words


def train(recipe=RECIPE):
    Path("r.py").write_text(recipe)
    np.savez("x.npz", x=np.ones((2, 1), np.float32))
    Command("train", "r.py", "--run-dir", "run").ends_with(0)


def files():
    found = (each for each in Path().rglob("*") if each.is_file() and not each.name.startswith("output-"))
    return {each: each.read_bytes() for each in found}


def test_outputs_take_the_named_form_and_replace_only_their_like():
    train()
    Path("latest.npz").symlink_to("p.npz")
    outs = ["p.npz", "p.npz", "latest.npz", "p.csv", "p.csv", "run", "new/"]
    exports = ["export run --out raw", "export run --out raw --raw", "export run --out mean"]
    said = Command(in_turn, *((each, 0) for each in [*(f"predict run --out {o}" for o in outs), *exports])).ends_with(0)
    assert Path("latest.npz").is_symlink()
    for path in ("p.npz", "run/predictions.npz", "new/predictions.npz"):
        assert np.load(path)["x"].tolist() == [[1], [1]]
    assert list(csv.DictReader(Path("p.csv").read_text().splitlines())) == [{"x.0": "1.0", "text": 'é, "b"'}] * 2
    for folder, kind, weight in [("raw", "raw", -2), ("mean", "averaged", -1.5)]:
        assert f"Wrote {folder}/model.keras ({kind} weights)\nWrote {folder}/other.keras (raw weights)" in said
        assert keras.saving.load_model(f"{folder}/model.keras").get_weights()[0].item() == weight

    keras.saving.load_model("mean/other.keras").save("mean/other.keras")
    with zipfile.ZipFile("new/predictions.npz", "a") as archive:
        archive.writestr("notes.txt", "mine")
    Path("p.csv").write_text("my corrections")
    Path("linked.npz").symlink_to("run/run.json")
    before = files()
    outs = ["run/run.json", "run/.lock", "r.py", "x.npz", "linked.npz", "p.csv", "new", "r.py/p.npz", "q.txt", "q.npy"]
    refused = [*(f"predict run --out {each}" for each in outs), "predict run --data p.npz --out latest.npz"]
    refused += ["export run --out mean --raw", "export run --out r.py"]
    said = Command(in_turn, *((each, 2) for each in refused)).ends_with(0)
    assert files() == before and "is an input" in said and "Make room" not in said


def test_pictures_replace_only_earlier_ones():
    train(RECIPE.replace("def predict(self, x):", "def samples(self):\n        return {'a': tf.ones([1, 2, 2])}"))
    sample = next(Path("run/samples").iterdir())
    outs = {"v1.2": 0, "v1.2/": 0, "v1.2/a.png": 0, sample: 2, "a.jpg": 2, "r.py/": 2}
    Command(in_turn, *((f"predict run --out {out}", code) for out, code in outs.items())).ends_with(0)
    assert Path("v1.2/a.png").read_bytes() == sample.read_bytes()


class Words(stepkit.TrainStep):
    def __init__(self):
        super().__init__()
        self.lookup = layers.StringLookup(vocabulary=["a", "b"])
        self.words = layers.StringLookup(vocabulary=["a", "b"], invert=True)
        self.tokens = layers.TextVectorization(vocabulary=["a", "b"])
        self.add = layers.Add()
        self.model = keras.Sequential([keras.Input([None], dtype="int64"), layers.Embedding(4, 1)])
        self.optimizer = keras.optimizers.SGD(1.0)

    def train(self, words):
        ids = self.add([self.lookup(self.words(self.lookup(words))), 0 * self.tokens(words)])
        return stepkit.minimize(lambda ids: {"loss": self.model(ids)}, ids, {"loss": (self.model, self.optimizer)})


@pytest.mark.parametrize("as_saved_model", [False, True])
def test_preprocessing_layers_are_exported_or_left_out(as_saved_model, caplog):
    step = fit(Words, [np.array([["a"], ["b"]])], plan="graph").step
    load = tf.saved_model.load if as_saved_model else keras.saving.load_model
    written = stepkit.export(step, "out", format="saved_model" if as_saved_model else "keras")
    held = {each.stem: load(each) for each in written.values()}
    call = {name: each.serve if as_saved_model else each for name, each in held.items()}
    assert held.keys() == {"lookup", "words", "tokens", "model"} and "'add', a layer that is not" in caplog.text
    assert call["lookup"](tf.constant([["b", "a", "c"]])).numpy().tolist() == [[2, 1, 0]]
    assert call["words"](tf.constant([[2]], tf.int64)).numpy().tolist() == [[b"b"]]
    assert call["tokens"](tf.constant([["b a"]])).numpy().tolist() == [[3, 2]]


def into_closed_pipes(*commands):
    for command in commands:
        reader, writer = os.pipe()
        os.close(reader)
        with os.fdopen(writer, "w", buffering=1) as sys.stdout:
            in_turn(command)
    sys.stdout = None
    in_turn(commands[0])


def test_a_closed_pipe_changes_no_exit_code():
    train()
    commands = ["show run", "show run --json", "eval run", "predict run", "export run --out out", "new a", "--version"]
    assert Command(into_closed_pipes, *((each, 0) for each in commands)).ends_with(0) == ""
    assert Path("out/other.keras").exists()
