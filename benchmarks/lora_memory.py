"""LoRA on DistilBERT: the peak memory of the finetune recipe against that of `Model.fit`, and its checkpoint's size.

Each contender is a process of its own, which loads the model, tokenizes, and trains and validates for two epochs.
stepkit runs with its default options and saves; `fit` saves nothing. It needs the extra `hub`.
"""

import dataclasses
import multiprocessing
import resource
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import keras
from verdicts import print_hardware, train_silently, verdict

from stepkit.base.recipe_files import import_recipe, shipped_recipes

CONFIG = {"model": "hf://distilbert/distilbert-base-uncased", "lora": 8, "frozen_epochs": 0, "classes": 2}
BATCH_SIZE, TOKENS, TEXTS = 8, 64, 18
ROUNDS = 1  # Or give a number as the argument.
LIMIT = 1.1


def recipe_for(folder: Path) -> Any:
    recipe = import_recipe(shipped_recipes()["finetune"])
    sizes = {"data": str(folder / "texts.csv"), "batch_size": BATCH_SIZE, "size": TOKENS}
    return dataclasses.replace(recipe, config=dataclasses.replace(recipe.config, **CONFIG, **sizes))


def with_fit(folder: Path) -> int:
    recipe = recipe_for(folder)
    data, validation = (make(recipe.config).arrays for make in (recipe.data, recipe.eval_data))
    model = recipe.step(recipe.config).model
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    model.fit(*data, batch_size=BATCH_SIZE, epochs=2, validation_data=validation, verbose=0)
    return sum(each.value.shape.num_elements() * each.value.dtype.size for each in model.weights)


def with_stepkit(folder: Path) -> None:
    train_silently(recipe_for(folder), epochs=2, run_dir=folder / "run")


def resumed(folder: Path) -> None:
    train_silently(recipe_for(folder), epochs=4, run_dir=folder / "run")


def measured(train: Callable[[Path], Any], folder: Path) -> tuple[float, Any]:
    result = train(folder)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6, result


def one_round(pool: ProcessPoolExecutor) -> tuple[list[float], float, float]:
    """The three peaks, the weights and the checkpoint, in MB."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rows = "".join(f"{f'text number {index} ' * 20},{index % 2}\n" for index in range(TEXTS))
        (folder / "texts.csv").write_text(f"text,label\n{rows}")
        results = [pool.submit(measured, each, folder).result() for each in (with_fit, with_stepkit, resumed)]
        saved = sum(each.stat().st_size for each in max((folder / "run/checkpoints").iterdir()).iterdir())
    return [peak for peak, _ in results], results[0][1] / 1e6, saved / 1e6


def main(rounds: int = ROUNDS) -> bool:
    print_hardware()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        peaks, weights, saved = zip(*(one_round(pool) for _ in range(rounds)), strict=True)
    fit, fresh, again = map(statistics.median, zip(*peaks, strict=True))
    comparisons = [
        ("peak memory", fresh, "Model.fit", fit),
        ("peak memory of a resumed run", again, "Model.fit", fit),
        ("checkpoint", saved[0], "the weights", weights[0]),
    ]
    met = [
        verdict(f"{what} {ours:.0f} MB; {base} {its:.0f} MB: {ours / its:.3f}", f"at most {LIMIT}", ours <= LIMIT * its)
        for what, ours, base, its in comparisons
    ]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
