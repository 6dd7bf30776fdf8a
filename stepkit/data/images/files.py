"""Images as arrays: `.npy` and `.npz` files, and the named data sets. Nothing is unpickled."""

import gzip
import zipfile
import zlib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

import keras
import numpy as np

from stepkit.base.errors import StepkitError, listing
from stepkit.data.images.album import Album, Splits
from stepkit.data.images.pixels import Shape, as_bytes, pixels_of_array

NAMES = ("sample", "fashion-mnist", "mnist")
DEBIAN_FOLDER = Path("/usr/share/datasets")
_IDX_PREFIXES = {"train": "train", "test": "t10k"}
_CHANNELS = (1, 3, 4)
_FORM = "Save them as np.savez(path, images=..., labels=...), with images as [count, height, width, channels]."


def by_name(name: str) -> Splits:
    if name == "sample":
        with resources.as_file(resources.files("stepkit.data") / "sample" / "fashion_mnist.npz") as path:
            return in_file(path)
    if holds_idx_files(DEBIAN_FOLDER / name):
        return in_idx_files(DEBIAN_FOLDER / name)
    try:
        parts = getattr(keras.datasets, name.replace("-", "_")).load_data()  # From its cache, if it is there.
    except Exception as error:  # Keras raises no narrower kind.
        raise StepkitError(
            f"{name} is not on this machine, and Keras could not download it ({error}). Give the path of a folder "
            "with its four .gz files. On Debian: apt-get install dataset-fashion-mnist."
        ) from None
    return {split: _album(name, *part) for split, part in zip(_IDX_PREFIXES, parts, strict=True)}


def holds_idx_files(folder: Path) -> bool:
    return (folder / "train-images-idx3-ubyte.gz").is_file()


def in_idx_files(folder: Path) -> Splits:
    kinds = ("images-idx3", "labels-idx1")
    return {
        split: _album(str(folder), *(_read_idx(folder / f"{prefix}-{kind}-ubyte.gz") for kind in kinds))
        for split, prefix in _IDX_PREFIXES.items()
    }


def in_file(path: Path) -> Splits:
    try:
        held = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(held, np.ndarray):
            return {"train": _album(str(path), held, None)}
        with held:
            arrays = dict(held)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        is_pickle = "pickle" in str(error) or "Python objects" in str(error)
        cause = "it is damaged, or holds Python objects, which are never unpickled" if is_pickle else error
        raise StepkitError(f"{path} cannot be read as arrays of images: {cause}. {_FORM}") from None
    testing = {key: each for key, each in arrays.items() if "test" in key.lower()}
    testing = testing or {key: each for key, each in arrays.items() if "val" in key.lower()}
    training = {key: each for key, each in arrays.items() if "train" in key.lower()}
    parts = {"train": training, "test": testing} if training and testing else {"train": arrays}
    return {split: _album(str(path), *_pair(path, part)) for split, part in parts.items()}


def _pair(path: Path, arrays: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
    stacks = [key for key, each in arrays.items() if each.ndim >= 3]
    stacks = ["images"] if "images" in arrays else stacks
    if len(stacks) != 1:
        held = listing(f"{key} {list(each.shape)}" for key, each in arrays.items())
        raise StepkitError(f"It is not clear which array of {path} holds the images. It has: {held}. {_FORM}")
    others = [key for key, each in arrays.items() if each.ndim in (1, 2)]
    named = [key for key in others if "label" in key.lower() or "y" in key.lower().split("_")] or others
    return arrays[stacks[0]], arrays[named[0]] if len(named) == 1 else None


def _album(where: str, images: np.ndarray, labels: np.ndarray | None) -> Album:
    given = images.shape
    images = images[..., None] if images.ndim == 3 else images
    if images.ndim == 4 and images.shape[-1] not in _CHANNELS and images.shape[1] in _CHANNELS:
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[-1] not in _CHANNELS or not images.size or images.dtype.kind not in "biuf":
        raise StepkitError(f"{where} holds {images.dtype} values of shape {list(given)}, which are no images. {_FORM}")
    black, white = _range_of(where, images)
    count, height, width, channels = images.shape
    if labels is not None and labels.ndim == 2:
        labels = labels[:, 0] if labels.shape[1] == 1 else labels.argmax(1)
    is_labelled = labels is not None and len(labels) == count
    return Album(
        count=count,
        shape=Shape(height, width, min(channels, 3)),
        read=lambda index, shape: pixels_of_array(as_bytes(images[index], black, white), shape),
        labels=labels if is_labelled else None,
        why_unlabelled=f"it has no array with one label for each of its {count:,} images. {_FORM[:-1]}",
        pixels=images if images.dtype == np.uint8 and channels < 4 else None,
    )


def _range_of(where: str, images: np.ndarray) -> tuple[float, float]:
    if images.dtype == np.uint8:
        return 0, 255
    least, most = float(images.min()), float(images.max())
    ranges = [(0, 65535)] if images.dtype == np.uint16 else [(0, 1), (-1, 1), (0, 255), (0, 65535)]
    slack = 0.01  # Resampling overshoots.
    if fit := next(((low, high) for low, high in ranges if low - slack <= least and most <= high + slack), None):
        return fit
    raise StepkitError(f"{where} has values from {least:g} to {most:g}. Scale them to [0, 1], [-1, 1] or [0, 255].")


def _read_idx(path: Path) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes())
        rank = content[3]
        shape = np.frombuffer(content, ">u4", count=rank, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise StepkitError(f"{path} cannot be read: {error}. Fetch it again.") from None
