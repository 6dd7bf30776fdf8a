"""Trains `cgan` on 1,000 images of Fashion-MNIST, with and without its augmentation, and measures its samples.

It needs the full Fashion-MNIST. The runs stay in runs/quality, with their pictures, and one that is finished is reused.
The figures set 10,000 samples from the averaged weights against the 10,000 test images, in the 128 features of the
classifier that quality.py trains on all 60,000 training images. They are not comparable with Inception FID.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from quality import arrays, judge, trained
from verdicts import print_hardware, verdict

import stepkit


def write_few_images(path: str) -> tuple[np.ndarray, np.ndarray]:
    """The first 100 of each class."""
    images, labels = arrays("fashion-mnist", "train")
    rows = np.sort(np.concatenate([np.flatnonzero(labels == each)[:100] for each in range(10)]))
    np.savez(path, images=images[rows], labels=labels[rows])
    return images[rows], labels[rows]


def measure(title: str, images: np.ndarray, labels: np.ndarray, metrics: list[Any]) -> float:
    """Prints all figures of some images in [0, 1], and gives their FID."""
    agreed = 0
    for metric in metrics:
        metric.reset_state()
    for start in range(0, len(images), 500):
        batch = images[start : start + 500].astype(np.float32)
        agreed += (np.argmax(judge().head(judge().features(batch)), 1) == labels[start : start + 500]).sum()
        for metric in metrics:
            metric.update_state(generated=batch)
    figures = {metric.name: float(metric.result()) for metric in metrics} | {"agreement": agreed / len(images)}
    print(f"{title}: " + ", ".join(f"{name} {value:.4g}" for name, value in figures.items()), flush=True)
    return figures["fid"]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    tf.config.threading.set_intra_op_parallelism_threads(1)  # The bits of a run depend on it.
    print_hardware()
    Path("runs/quality").mkdir(parents=True, exist_ok=True)
    os.chdir("runs/quality")
    few, few_labels = write_few_images("few.npz")
    test = arrays("fashion-mnist", "test")
    real, kinds = (test[0] / 255).astype(np.float32), (stepkit.metrics.Precision, stepkit.metrics.Recall)
    metrics = [kind(judge().features, real=real) for kind in (stepkit.metrics.FID, *kinds)]
    metrics.append(stepkit.metrics.FID("random", real=real, name="fid in random features"))
    measure("the 1,000 training images", few / 255, few_labels, metrics)
    fids = {}
    for name, augment in (("with", True), ("without", False)):
        run = trained("cgan", f"few-{name}-{seed}", {"seed": seed, "plan": "graph"}, data="few.npz", augment=augment)
        drawn = stepkit.predict(run.step, stepkit.Arrays(test, 500))
        fids[name] = measure(f"{name} augmentation", drawn["generated"], drawn["label"], metrics)
        print(", ".join(f"{key} {run.history[-1][key]:.3g}" for key in ("real_accuracy", "augmentation")))
    figure = f"cgan: FID {fids['with']:.4g} with augmentation"
    return verdict(figure, f"below the {fids['without']:.4g} without", fids["with"] < fids["without"])


if __name__ == "__main__":
    sys.exit(not main())
