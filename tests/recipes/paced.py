"""A step whose speed on the trials' clocks depends on its threads, so that a test knows which number must win."""

import os
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import stepkit
from stepkit.plans import auto, trials
from stepkit.training.threads import contest


@dataclass(frozen=True)
class Config:
    width: int = 2
    lr: float = 0.1


class Step(stepkit.TrainStep):
    def __init__(self, config):
        super().__init__()
        self.model, self.optimizer = keras.layers.Dense(config.width), keras.optimizers.SGD(config.lr)
        threads = tf.config.threading.get_intra_op_parallelism_threads()
        with Path("starts.txt").open("a") as starts:
            print(os.getpid(), threads, file=starts)
        contest._speed = lambda sizer: sizer.advance(1) * (2 if str(threads) == os.environ["FASTEST"] else 1)
        auto.try_plans = lambda graph, *_: (graph, trials.Verdict(graph_speed=100))

    def train(self, x):
        return stepkit.minimize(lambda x: {"loss": self.model(x) ** 2}, x, {"loss": (self.model, self.optimizer)})


def data(config):
    return stepkit.Arrays(np.ones([4, 1], np.float32), 2)


recipe = stepkit.Recipe(Step, data, Config(), hooks=[lambda *_: stepkit.Stop()])

if __name__ == "__main__":
    stepkit.train(recipe, epochs=int(os.environ["EPOCHS"]), run_dir="script")
