"""One weight that rolls down to 1. After n steps of one an epoch, val_loss is (1 - 2 lr)^2n + seed / 100."""

import json
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import stepkit

print("The recipe speaks.")


@dataclass(frozen=True)
class Config:
    lr: float = 0.25
    noise: float = 0.0
    batches: int = 1
    note: str = ""
    fault: str = "none"

    def __post_init__(self):
        if self.note == "odd" and self.batches == 2:
            raise ValueError("an odd note needs an odd number of batches")


class Bowl(stepkit.TrainStep):
    def __init__(self, config):
        super().__init__()
        seen = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "TF_NUM_INTRAOP_THREADS")}
        with Path("starts.jsonl").open("a") as starts:
            print(json.dumps({"pid": os.getpid(), "lr": config.lr, **seen}), file=starts)
        if config.fault == "raise" and not Path("mended").exists():
            raise ValueError("the bowl has a hole")
        if config.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        self.noise, self.handicap = config.noise, _seed() / 100
        self.model = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        self.optimizer = keras.optimizers.SGD(config.lr)

    def train(self, x):
        target = 1 + self.noise * self.rng.normal([])
        updates = {"loss": (self.model, self.optimizer)}
        return stepkit.minimize(lambda x: {"loss": tf.square(self.model(x) - target)}, x, updates)

    def evaluate(self, x):
        return {"loss": tf.square(self.model(x) - 1) + self.handicap}


def _seed():
    """NumPy's generator begins with it."""
    return int(np.random.get_state()[1][0])


def dawdle(values, iteration):
    if Path("dawdle").exists():
        time.sleep(0.5)


def ones(config):
    return stepkit.Arrays(np.ones([config.batches, 1], np.float32), 1)


recipe = stepkit.Recipe(
    Bowl, ones, Config(), eval_data=ones, loggers=[dawdle], options=stepkit.Options(epochs=2, plan="eager")
)
