"""`stepkit sample`, and `--recipe` on the commands that open a stored run."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from processes import Command

import stepkit
from stepkit.cli.main import main

RECIPE = """
import dataclasses, keras, numpy as np, stepkit, tensorflow as tf

@dataclasses.dataclass
class Config:
    label: int = 0
    width: int = 1
    seed: int = 0

class Step(stepkit.TrainStep):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.model = keras.Sequential([keras.Input([1]), keras.layers.Dense(config.width, None, False, "zeros")])
        self.optimizer = keras.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5)

    def train(self, x):
        return stepkit.minimize(self.evaluate, x, {"loss": (self.model, self.optimizer)})

    def evaluate(self, x):
        return {"loss": self.model(x)[:, 0]}

    def samples(self):
        return {"fake": tf.concat([tf.fill([3, 1, 4], self.config.label / 255), self.rng.uniform([3, 3, 4])], 1)}

data = lambda config: [np.ones((2, 1), np.float32)]
recipe = stepkit.Recipe(Step, data, Config(), data, options=stepkit.Options(epochs=2, plan="graph"))
"""
NEWER = RECIPE.replace(
    "    def samples",
    "    def predict(self, x):\n        return {'y': self.model(x * 0 + 1), 'z': self.rng.normal(tf.shape(x))}\n\n"
    "    def samples",
).replace('"loss": self.model(x)[:, 0]', '"loss": self.model(x)[:, 0], "new": self.config.label')


def in_turn(*commands):
    for words, code in commands:
        assert main(words.split()) == code, words


def said(*commands, code=0):
    return Command(in_turn, *((each, code) for each in commands)).ends_with(0)


def pngs(folder):
    return [each.read_bytes() for each in sorted(Path(folder).iterdir())]


def test_the_command_draws_what_its_flags_ask_for():
    Path("r.py").write_text(RECIPE)
    told = said(
        "train r.py --run-dir run",
        "sample run --count 7 --seed 1 --label 3 --out many",
        "sample run --count 4 --seed 1 --label 3 --out few --pixel-range 0 1",
        "sample run --count 4 --seed 2 --label 3 --pixel-range -1 1",
        "predict run --options.seed 1 --out grid.png",
        "predict run --out usual.png",
        "predict run --options.seed 0 --out seeded.png",
    )
    assert "Wrote 7 pictures to many (Step.samples, averaged weights)" in told and "has changed" not in told
    assert pngs("few") == pngs("many")[:4] and len({*pngs("many"), *pngs("samples")}) == 11
    assert [Image.open(f"{each}/000003.png").getpixel((0, 0)) for each in ("few", "samples")] == [3, 129]
    assert Path("grid.png").read_bytes() != Path("usual.png").read_bytes() == Path("seeded.png").read_bytes()
    told = said(*(f"sample run {each}" for each in ("--width 2", "--lable 3", "--count 0", "--out r.py")), code=2)
    assert "width changed from 1 to 2" in told and "Did you mean '--label'" in told


def test_new_code_opens_an_old_run():
    Path("r.py").write_text(RECIPE)
    said("train r.py --run-dir run --label 5")
    Path("r.py").write_text(NEWER)
    told = said("eval run")
    assert f"pass --recipe {Path('r.py').resolve()}" in told and "new 5" not in told
    told = said(
        "eval run --recipe r.py",
        "sample run --recipe r.py --count 3 --out rows.csv",
        *(f"predict run --recipe r.py --options.seed {seed} --out {seed}.npz" for seed in (1, 2)),
    )
    assert "new 5" in told and "has changed" not in told
    assert np.loadtxt("rows.csv", delimiter=",", skiprows=1)[:, 0].tolist() == [-1.5] * 3
    assert (np.load("1.npz")["z"] != np.load("2.npz")["z"]).all()
    assert hasattr(stepkit.load("run", recipe=Path("r.py")), "predict") and not hasattr(stepkit.load("run"), "predict")
    Path("renamed.py").write_text(NEWER.replace("self.model", "self.net"))
    with pytest.raises(stepkit.StepkitError, match="holds a model named 'model', and the step has none"):
        stepkit.load("run", recipe="renamed.py")


def test_a_run_from_python_is_exported_with_its_recipe():
    Path("r.py").write_text(RECIPE)
    stepkit.train(runpy.run_path("r.py")["recipe"], run_dir="run")
    told = said("export run --out out", "export run --out out --recipe absent.py", code=2)
    assert "--recipe FILE" in told and "There is no recipe 'absent.py'" in told
    told = said("export run --out out --recipe r.py", "sample run --recipe r.py --seed 1 --config.seed 2")
    assert "Wrote out/model.keras (averaged weights)" in told and len(pngs("samples")) == 64
