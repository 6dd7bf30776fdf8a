"""Image data sets by name."""

from importlib import resources
from typing import Literal

import numpy as np

from stepkit.base.errors import StepkitError
from stepkit.data.arrays import Arrays


def images(name: str, batch_size: int, *, split: Literal["train", "test"] = "train", labels: bool = False) -> Arrays:
    """Batches of uint8 images, `[batch, height, width, channels]`, or with `labels`, of (images, labels).

    `sample` is 5,000 training and 1,000 test images of Fashion-MNIST, shipped with stepkit.
    Only the training split is shuffled.
    """
    if name != "sample":
        raise StepkitError(
            f"There is no data set named '{name}'. Use sample, or return your own images from the recipe's "
            "data function, as stepkit.Arrays(images, batch_size)."
        )
    if split not in ("train", "test"):
        raise StepkitError(f"There is no split named '{split}'. Use train or test.")
    with (
        (resources.files(__package__) / "sample" / "fashion_mnist.npz").open("rb") as file,
        np.load(file) as held,
    ):
        pixels, classes = held[f"{split}_images"][..., None], held[f"{split}_labels"].astype(np.int64)
    return Arrays((pixels, classes) if labels else pixels, batch_size, shuffle=split == "train")
