"""A run that is measured with an extractor, through the commands that open it."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
from processes import Command

from stepkit.cli.main import main

TINY = "--data images.npz --size 4 --batch-size 4 --epochs 1 --steps-per-epoch 1 --plan graph --run-dir run"
ON_ITS_TRAINING_SET = """
import keras, numpy as np, stepkit, tensorflow as tf

class Blob(stepkit.TrainStep):
    def __init__(self):
        super().__init__()
        self.centre, self.optimizer = keras.Variable(tf.zeros([4])), keras.optimizers.SGD(0.1)
        self.fid = stepkit.metrics.FID(tf.identity)

    def train(self, real):
        forward = lambda real: {"loss": tf.square(real - self.centre)}
        return stepkit.minimize(forward, real, {"loss": (self.centre, self.optimizer)})

    def evaluate(self, real):
        self.fid.update_state(real, self.centre + self.rng.normal(tf.shape(real)))

points = stepkit.Arrays(np.random.default_rng(0).normal(3, 1, (12, 4)).astype("float32"), 4)
recipe = stepkit.Recipe(Blob, points, eval_data=points)
"""


@pytest.fixture(autouse=True)
def images_and_an_extractor():
    np.savez(
        "images.npz", images=np.random.default_rng(0).integers(0, 256, (12, 4, 4, 1), "uint8"), labels=[0, 1, 2] * 4
    )
    keras.Sequential([keras.Input([4, 4, 1]), keras.layers.Flatten(), keras.layers.Dense(2)]).save("judge.keras")


def in_turn(code, *commands):
    for words in commands:
        assert main(words.split()) == code, words


def said(*commands, code=0):
    return " ".join(Command(in_turn, code, *commands).ends_with(0).split())


def test_a_run_gives_its_generator_without_its_extractor():
    said(f"train gan {TINY} --fid judge.keras")
    Path("judge.keras").unlink()
    said("export run --out exported", "sample run --count 2")
    assert Path("exported/generator.keras").is_file() and len(list(Path("samples").iterdir())) == 2
    told = said("eval run", f"train gan {TINY}2 --fid judge.keras", code=2)
    assert told.count("judge.keras cannot be loaded") == 2 and not Path("run2").exists()


def test_marked_flags_reach_the_step_and_idle_ones_are_told_of():
    told = said(f"train cgan {TINY} --classes 3", "predict run --label 2 --batch-size 6 --out p.npz")
    assert np.load("p.npz")["label"].tolist() == [2] * 12 and "does not reach" not in told
    flags = ["--fid", "judge.keras", "--latent-dim", "3", "--devices", "cpu:2", "--json"]
    told = Command("eval", "run", *flags).ends_with(0)
    (found,) = (json.loads(line) for line in told.splitlines() if line.startswith("{"))
    assert found["fid"] > 0 and found["captions"] == {"fid": "in judge.keras features"}
    assert "--latent-dim does not reach the step" in told


@pytest.mark.slow
def test_check_does_not_call_the_training_set_a_leak_for_fid():
    Path("r.py").write_text(ON_ITS_TRAINING_SET)
    told = said("check r.py")
    assert "12 of 12 real samples are also in the training data" in told
