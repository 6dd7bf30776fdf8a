"""Trains each shipped recipe with its defaults, and reports its quality against a trivial baseline.

It needs the full Fashion-MNIST. The runs stay in runs/quality, with their pictures, and one that is finished is reused.
`finetune` needs the extra `hub`, and runs only when it is named.
Generators are judged by the Frechet distance of 5,000 samples from the 10,000 test images, in the 128 features of a
small classifier. That is not comparable with Inception FID.
"""

import argparse
import dataclasses
import functools
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from verdicts import print_hardware, silently, train_silently, verdict

import stepkit
from stepkit.base.recipe_files import import_recipe, shipped_recipes
from stepkit.step.record import record_of
from stepkit.step.state.averaging import averaged_weights
from stepkit.step.state.inventory import Inventory
from stepkit.training.train import train_with

Score = tuple[str, float, str, float]  # What is measured, its value, the baseline and its value.


def arrays(name: str, split: Any) -> Any:
    return stepkit.images(name, 128, split=split, labels=True).arrays  # type: ignore[union-attr]


class Judge(stepkit.TrainStep):
    def __init__(self) -> None:
        super().__init__()
        blocks = [each for n in (16, 32) for each in (layers.Conv2D(n, 3, activation="relu"), layers.MaxPooling2D())]
        self.features = keras.Sequential(
            [keras.Input([28, 28, 1]), *blocks, layers.Flatten(), layers.Dense(128, "relu")]
        )
        self.head = layers.Dense(10)
        self.optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(3e-3, self.total_steps))

    def train(self, batch: Any) -> Any:
        def forward(batch: Any) -> Any:
            logits = self.head(self.features(tf.cast(batch[0], tf.float32) / 255))
            return {"loss": tf.nn.sparse_softmax_cross_entropy_with_logits(batch[1], logits)}

        return stepkit.minimize(forward, batch, {"loss": ([self.features, self.head], self.optimizer)})


@functools.cache
def judge() -> Judge:
    recipe = stepkit.Recipe(Judge, lambda: stepkit.Arrays(arrays("fashion-mnist", "train"), 128))
    return train_silently(recipe, epochs=5, plan="graph", run_dir="runs/judge").step


def frechet(images: Any) -> float:
    real = (arrays("fashion-mnist", "test")[0] / 255).astype(np.float32)
    fid = stepkit.metrics.FID(judge().features, real=real)
    for batch in np.array_split(np.asarray(images, np.float32), 10):
        fid.update_state(generated=batch)
    return float(fid.result())


def of_samples(run: stepkit.Run) -> Score:
    draws = np.concatenate([run.step.samples()["generated"] for _ in range(79)])[:5000].clip(0, 1)
    return "Frechet distance", frechet(draws), "uniform noise", frechet(np.random.default_rng(0).random(draws.shape))


def of_accuracy(run: stepkit.Run) -> Score:
    labels = arrays("sample", "test")[1]
    return "test accuracy", run.history[-1]["val_accuracy"], "one class", np.bincount(labels).max() / len(labels)


def of_adaptation(run: stepkit.Run) -> Score:
    unadapted = trained("adaptation", "unadapted", confusion=0.0)
    return "target accuracy", run.history[-1]["val_accuracy"], "no adaptation", unadapted.history[-1]["val_accuracy"]


def of_pretraining(run: stepkit.Run) -> Score:
    scratch = trained("finetune", "scratch", pretrained=False)
    return "test accuracy", run.history[-1]["val_accuracy"], "from scratch", scratch.history[-1]["val_accuracy"]


def of_translation(run: stepkit.Run) -> Score:
    photos = tf.constant(arrays("fashion-mnist", "test")[0][-1000:] / 255, tf.float32)
    right = sys.modules[type(run.step).__module__].outlines(photos)
    ours, unchanged = (float(tf.reduce_mean(abs(each - right))) for each in (run.step.a_to_b(photos), photos))
    return "error against the true outline", ours, "the photograph", unchanged


def of_denoising(run: stepkit.Run) -> Score:
    return "PSNR", run.history[-1]["val_fine_psnr"], "the noisy image", -20 * np.log10(run.step.noise)


def of_likelihood(run: stepkit.Run) -> Score:
    mean, test = (arrays("sample", "train")[0].mean(0) / 255).clip(1e-4), arrays("sample", "test")[0] / 255
    baseline = -(test * np.log(mean) + (1 - test) * np.log1p(-mean)).sum() / len(test)
    return "negative ELBO", run.history[-1]["val_loss"], "the mean image", baseline


def of_text(run: stepkit.Run) -> Score:
    module = sys.modules[type(run.step).__module__]
    counts = np.array(list(Counter(b"".join(module.read_lines(module.Config()))).values()))
    shares = counts / counts.sum()
    return "nats a byte", run.history[-1]["val_loss"], "byte frequencies", -(shares * np.log(shares)).sum()


SCORES: dict[str, Callable[[stepkit.Run], Score]] = {
    **dict.fromkeys(["gan", "cgan", "wgan_gp", "diffusion"], of_samples),
    **dict.fromkeys(["classifier", "classifier-full", "distill"], of_accuracy),
    "adaptation": of_adaptation,
    "cyclegan": of_translation,
    "denoiser": of_denoising,
    "finetune": of_pretraining,
    "vae": of_likelihood,
    "text": of_text,
}
HIGHER_IS_BETTER = (of_accuracy, of_adaptation, of_denoising, of_pretraining)
OPTIONS = {"finetune": {"epochs": 2, "steps_per_epoch": 40}}  # Whole epochs of a ResNet are slow without a GPU.
TARGETS = {"gan": 20.0, "classifier-full": 0.925}


def trained(name: str, folder: str, options: dict[str, Any] | None = None, **changes: Any) -> stepkit.Run:
    source = shipped_recipes()[name]
    recipe = import_recipe(source)
    recipe = dataclasses.replace(recipe, config=dataclasses.replace(recipe.config, **changes))
    with silently():
        return train_with(recipe, {"run_dir": f"runs/{folder}", **(options or OPTIONS.get(name, {}))}, source)


def report(name: str) -> bool:
    began = time.monotonic()
    changes: dict[str, Any] = {"data": "fashion-mnist"} if name.endswith("-full") else {}
    run = trained(name.removesuffix("-full"), name, **changes)
    seconds = time.monotonic() - began
    with averaged_weights(Inventory(record_of(run.step))):
        what, value, baseline, its_value = SCORES[name](run)
    bar, is_rising = TARGETS.get(name, its_value), SCORES[name] in HIGHER_IS_BETTER
    figure = f"{name}: {what} {value:.4g}; {baseline} {its_value:.4g}; {seconds:.0f} s"
    return verdict(figure, f"{'above' if is_rising else 'below'} {bar:.4g}", value > bar if is_rising else value < bar)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    default = [name for name in SCORES if name != "finetune"]
    parser.add_argument("recipes", nargs="*", default=default, help=f"default: {' '.join(default)}")
    names = parser.parse_args().recipes
    print_hardware()
    Path("runs/quality").mkdir(parents=True, exist_ok=True)
    os.chdir("runs/quality")
    return all([report(name) for name in names])  # noqa: C419


if __name__ == "__main__":
    sys.exit(not main())
