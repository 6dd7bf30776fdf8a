"""Images as arrays: `.npy` and `.npz` files, and the named data sets."""

from importlib import resources
from pathlib import Path

import keras
import numpy as np

from stepkit.base.errors import StepkitError, listing
from stepkit.data.images.array_files import FORM, Npz, open_arrays, read_idx
from stepkit.data.images.image_set import ImageSet, Splits, splits_to_read
from stepkit.data.images.pixels import Shape, as_bytes, pixels_of_array

NAMES = ("sample", "fashion-mnist", "mnist")
DEBIAN_FOLDER = Path("/usr/share/datasets")
_IDX_PREFIXES = {"train": "train", "test": "t10k"}
_CHANNELS = (1, 3, 4)
_SPLITS = ("train", "test", "val")  # The first that an array's name holds counts: x_trainval is for training.

Shapes = dict[str, tuple[int, ...]]


def by_name(name: str) -> Splits:
    if name == "sample":
        with resources.as_file(resources.files("stepkit.data") / "sample" / "fashion_mnist.npz") as path:
            return in_file(path, "train")
    if holds_idx_files(DEBIAN_FOLDER / name):
        return in_idx_files(DEBIAN_FOLDER / name)
    try:
        parts = getattr(keras.datasets, name.replace("-", "_")).load_data()  # From its cache, if it is there.
    except Exception as error:  # Keras raises no narrower kind.
        raise StepkitError(
            f"{name} is not on this machine, and Keras could not download it ({error}). Give the path of a folder "
            "with its four .gz files. On Debian: apt-get install dataset-fashion-mnist."
        ) from None
    return {split: _image_set(name, *part) for split, part in zip(_IDX_PREFIXES, parts, strict=True)}


def holds_idx_files(folder: Path) -> bool:
    return (folder / "train-images-idx3-ubyte.gz").is_file()


def in_idx_files(folder: Path) -> Splits:
    kinds = ("images-idx3", "labels-idx1")
    return {
        split: _image_set(str(folder), *(read_idx(folder / f"{prefix}-{kind}-ubyte.gz") for kind in kinds))
        for split, prefix in _IDX_PREFIXES.items()
    }


def in_file(path: Path, split: str) -> Splits:
    held = open_arrays(path)
    if isinstance(held, np.ndarray):
        return {"train": _image_set(str(path), held, None)}
    parts = _by_split(held.shapes)
    return {each: _image_set(str(path), *_pair(held, parts[each])) for each in splits_to_read(parts, split)}


def _by_split(shapes: Shapes) -> dict[str, Shapes]:
    split_of = {key: next((each for each in _SPLITS if each in key.lower()), None) for key in shapes}
    parts = {split: {key: shapes[key] for key in shapes if split_of[key] == split} for split in _SPLITS}
    parts = {split: part for split, part in parts.items() if any(len(each) >= 3 for each in part.values())}
    return parts if "train" in parts and len(parts) > 1 else {"train": shapes}


def _pair(archive: Npz, shapes: Shapes) -> tuple[np.ndarray, np.ndarray | None]:
    stacks = ["images"] if "images" in shapes else [key for key, each in shapes.items() if len(each) >= 3]
    if len(stacks) != 1:
        held = listing(f"{key[:40]} {list(each)}" for key, each in list(shapes.items())[:12])
        raise StepkitError(f"It is not clear which array of {archive.path} holds the images. It has: {held}. {FORM}")
    others = [key for key, each in shapes.items() if len(each) in (1, 2)]
    named = [key for key in others if "label" in key.lower() or "y" in key.lower().split("_")] or others
    return archive.read(stacks[0]), archive.read(named[0]) if len(named) == 1 else None


def _image_set(where: str, images: np.ndarray, labels: np.ndarray | None) -> ImageSet:
    given = images.shape
    images = images[..., None] if images.ndim == 3 else images
    if images.ndim == 4 and images.shape[-1] not in _CHANNELS and images.shape[1] in _CHANNELS:
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[-1] not in _CHANNELS or not images.size or images.dtype.kind not in "biuf":
        raise StepkitError(f"{where} holds {images.dtype} values of shape {list(given)}, which are no images. {FORM}")
    black, white = _range_of(where, images)
    count, height, width, channels = images.shape
    if labels is not None and labels.shape[1:] == (1,):
        labels = labels[:, 0]
    return ImageSet(
        count=count,
        shape=Shape(height, width, min(channels, 3)),
        read=lambda index, shape: pixels_of_array(as_bytes(images[index], black, white), shape),
        areas=np.broadcast_to(height * width, count),
        labels=labels if labels is not None and _are_labels(labels, count) else None,
        why_unlabelled=f"it has no array with one label for each of its {count:,} images. {FORM[:-1]}",
        pixels=images if images.dtype == np.uint8 and channels < 4 else None,
    )


def _are_labels(array: np.ndarray, count: int) -> bool:
    return len(array) == count and array.size > 0 and (array.ndim == 1 or array.dtype.kind in "biuf")


def _range_of(where: str, images: np.ndarray) -> tuple[float, float]:
    if images.dtype == np.uint8:
        return 0, 255
    least, most = float(images.min()), float(images.max())
    ranges = [(0, 65535)] if images.dtype == np.uint16 else [(0, 1), (-1, 1), (0, 255), (0, 65535)]
    slack = 0.01  # Resampling overshoots.
    if fit := next(((low, high) for low, high in ranges if low - slack <= least and most <= high + slack), None):
        return fit
    raise StepkitError(f"{where} has values from {least:g} to {most:g}. Scale them to [0, 1], [-1, 1] or [0, 255].")
