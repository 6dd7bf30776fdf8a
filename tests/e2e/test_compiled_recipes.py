"""Every command works on a recipe whose step is a compiled Keras model."""

import json
from pathlib import Path

import keras
import numpy as np
from processes import Command
from steps import stored_history

import stepkit

RECIPE = """
import keras, numpy as np, stepkit

class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([keras.Input([3]), keras.layers.Dropout(0.1), keras.layers.Dense(2)])
        self.decoder = keras.layers.Dense(3)

    def call(self, x, training=None):
        return self.decoder(self.encoder(x))

def make():
    model = Autoencoder()
    model.compile("adam", "mse", metrics=["mae"])
    return model

x = np.random.default_rng(0).normal(size=(2, 9, 3)).astype("float32")
data, eval_data = (stepkit.Arrays((each, each), 4) for each in x)
recipe = stepkit.Recipe(make, data, eval_data=eval_data, callbacks=[keras.callbacks.CSVLogger("log.csv")])
"""


def test_the_commands():
    Path("auto.py").write_text(RECIPE)
    assert "Found nothing wrong." in Command("check", "auto.py").ends_with(0)
    assert "Fastest" in Command("bench", "auto.py", "--plan", "fused", "--rounds", 1, "--seconds", 0.01).ends_with(0)
    assert not Path("log.csv").exists()
    assert "Warning" not in Command("train", "auto.py", "--epochs", 2, "--devices", "cpu:2").ends_with(0)
    assert len(Path("log.csv").read_text().splitlines()) == 3
    values = json.loads(Command("eval", "runs/auto", "--json").ends_with(0).splitlines()[-1])
    np.testing.assert_allclose(values["mae"], stored_history("runs/auto")[-1]["val_mae"], rtol=1e-5)

    Command("predict", "runs/auto").ends_with(0)
    Command("export", "runs/auto", "--out", "out").ends_with(0)
    model = stepkit.load("runs/auto")
    x = np.random.default_rng(0).normal(size=(2, 9, 3))[1]
    np.testing.assert_allclose(np.load("predictions.npz")["predictions"], model(x), atol=1e-6)
    np.testing.assert_allclose(keras.saving.load_model("out/encoder.keras")(x), model.encoder(x), atol=1e-6)
    assert sorted(each.name for each in Path("out").glob("*.keras")) == ["encoder.keras", "model.keras"]

    Command(
        "train", "auto.py", "--epochs", 0, "--run-dir", "b", "--init-from", "runs/auto", "--restore", "encoder"
    ).ends_with(0)
    started = stepkit.load("b")
    pairs = [(getattr(started, name).weights[0], getattr(model, name).weights[0]) for name in ("encoder", "decoder")]
    assert [np.array_equal(*pair) for pair in pairs] == [True, False]
