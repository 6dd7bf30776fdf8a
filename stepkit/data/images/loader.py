"""Chooses a split of some images, and makes batches of it."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from stepkit.base.errors import StepkitError, listing, suggestion
from stepkit.base.log import logger, with_progress
from stepkit.base.spans import is_count
from stepkit.data.images import files
from stepkit.data.images.classes import classes_in, labels_of, one_hot_as_numbers
from stepkit.data.images.folders import in_folder
from stepkit.data.images.image_set import ImageSet, Splits
from stepkit.data.images.inspection import Inspection, inspection_of
from stepkit.data.images.pixels import PIXEL_LIMIT, Shape
from stepkit.data.sources.arrays import Arrays
from stepkit.data.sources.own_rows import OwnRows

_MEMORY_BYTES = 2**28  # Images that would take more are decoded batch by batch.
_CHUNK = 256
_DECODERS = 8
_QUERY = "_image_query"


@dataclass(frozen=True)
class ImageQuery:
    """The arguments of one call of `images`."""

    name: str | Path
    batch_size: int
    split: str
    labels: bool
    size: int | tuple[int, int] | None
    channels: int | None
    classes: int | None
    holdout: float
    drop_remainder: bool


def images(
    name: str | Path,
    batch_size: int,
    *,
    split: Literal["train", "val", "test"] = "train",
    labels: bool = False,
    size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    classes: int | None = None,
    holdout: float = 0.0,
    drop_remainder: bool = False,
) -> Arrays | OwnRows:
    """Batches of images from a named data set, a file of arrays or a folder.

    Args:
        name: `sample`, `fashion-mnist`, `mnist`, an .npz or .npy file, or a folder. A folder's subfolders are the
            classes, or they are `train` with `val`, `test` or both, and have the classes inside.
        batch_size: The images in a batch, over all devices. A batch is never larger than the data.
        split: `train`, `val` or `test`. The last two stand in for each other where the data has only one of them.
            Only `train` is shuffled.
        labels: Whether a batch is `(images, labels)`. Labels are int64 class numbers, with names numbered in sorted
            order. Multi-hot and soft labels stay rows, as float32.
        size: One side, or (height, width), to which images are scaled and cropped. Default: the commonest size.
        channels: 1 for grey or 3 for colour. Default: colour if any image has it.
        classes: How many classes the step has. Data with more, or with multi-hot or soft labels, is refused.
        holdout: For data with no splits, the share that serves as `val` and `test`, and that `train` leaves out.
            It is the same images whatever the seed.
        drop_remainder: Whether to leave out a last batch that is short.

    Returns:
        A source of uint8 `[batch, height, width, channels]`: `Arrays`, or `OwnRows` where the images would take more
        than 256 MiB and so are decoded batch by batch.

    Raises:
        StepkitError: The data cannot be found or read, lacks the split or the labels, or an argument is out of range.

    Example:
        >>> source = stepkit.images("sample", batch_size=32, split="val", labels=True)
        >>> pixels, labels = next(stepkit.endless(source, seed=0))
        >>> pixels.shape, labels.shape
        ((32, 28, 28, 1), (32,))
    """
    if split not in ("train", "val", "test"):
        raise StepkitError(f"There is no split named '{split}'. Use train, val or test.")
    if not is_count(batch_size):
        raise StepkitError(f"batch_size is {batch_size!r}. Give a whole number, 1 or more.")
    query = ImageQuery(name, batch_size, split, labels, size, channels, classes, holdout, drop_remainder)
    if (inspection := inspection_of(name)) is not None:
        return read_images(query, inspection)
    try:
        source = read_images(query, None)
    except StepkitError as error:
        vars(error)[_QUERY] = query
        raise
    vars(source)[_QUERY] = query
    return source


def query_of(outcome: Any) -> ImageQuery | None:
    """The call of `images` that returned this source or raised this error, if it had no inspection to go by."""
    return getattr(outcome, "__dict__", {}).get(_QUERY)


def read_images(query: ImageQuery, inspection: Inspection | None) -> Arrays | OwnRows:
    name, for_training = query.name, query.split == "train"
    splits = one_hot_as_numbers(_find(str(name), query.split))
    is_other_data = inspection is not None and bool(inspection.trained_on)
    image_set, rows = _choose(splits, query.split, None if is_other_data else query.holdout, name)
    shape = _shape(splits["train"].shape, query.size, query.channels)
    numbers = _labels(query, splits, image_set, inspection) if query.labels else None
    if name not in files.NAMES and (for_training or inspection):
        logger.info(_description(splits, name, with_classes=query.labels))
    if splits.keys() >= {"val", "test"}:
        logger.info(f'Reading the test split of {name}. To validate on its val split, pass split="val" to images.')
    if inspection:
        inspection.names = [image_set.names[row] for row in rows] if image_set.names else inspection.names or []
    batching = {"shuffle": for_training and not inspection, "drop_remainder": query.drop_remainder}
    return _source(image_set, rows, shape, numbers, min(query.batch_size, len(rows)), batching)


def _labels(query: ImageQuery, splits: Splits, image_set: ImageSet, inspection: Inspection | None) -> np.ndarray:
    if inspection and not inspection.needs_labels and _lacks_labels(image_set, query.classes):
        return np.zeros(image_set.count, np.int64)
    trained_on = inspection.trained_on if inspection and inspection.needs_labels else None
    return labels_of(splits, image_set, query.classes, query.name, _classes_of(trained_on) if trained_on else None)


def _lacks_labels(image_set: ImageSet, classes: int | None) -> bool:
    return image_set.labels is None or (image_set.labels.ndim == 2 and classes is not None)


def _find(name: str, split: str) -> Splits:
    path = Path(name).expanduser()
    if name in files.NAMES:
        return files.by_name(name)
    if name and path.is_dir():
        return files.in_idx_files(path) if files.holds_idx_files(path) else in_folder(path, split)
    if path.is_file() and path.suffix.lower() in (".npz", ".npy"):
        return files.in_file(path, split)
    near = suggestion(name, [*files.NAMES, *map(str, path.parent.glob("*"))])
    cause = f"{name} is no file of arrays." if path.is_file() else f"There is no data set named '{name}'.{near}"
    raise StepkitError(f"{cause} Give a folder of images, an .npz or .npy file, or one of: {listing(files.NAMES)}.")


def _choose(splits: Splits, split: str, holdout: float | None, name: Any) -> tuple[ImageSet, np.ndarray]:
    image_set = next(splits[each] for each in (split, "val", "test", "train") if each in splits)
    if len(splits) > 1 or holdout is None or (not holdout and split == "train"):
        return image_set, np.arange(image_set.count)
    if not 0 < holdout < 1:
        raise StepkitError(
            f"{name} has no val or test split of its own. Give holdout a share between 0 and 1, such as 0.1."
        )
    if image_set.count < 2:
        raise StepkitError(f"{name} holds one image, so none is left for testing. Add more.")
    # Not by the run's seed: every run on this data is to be tested on the same images.
    order = np.random.RandomState(0).permutation(image_set.count)
    held = min(image_set.count - 1, math.ceil(holdout * image_set.count))
    return image_set, np.sort(order[held:] if split == "train" else order[:held])


def _shape(found: Shape, size: int | tuple[int, int] | None, channels: int | None) -> Shape:
    sides = found[:2] if size is None else size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(map(is_count, sides)) or channels not in (None, 1, 3):
        raise StepkitError(f"size is {size} and channels is {channels}. Give a size of 1 or more, and 1 or 3 channels.")
    return Shape(sides[0], sides[1], channels or found.channels)


def _classes_of(name: str) -> np.ndarray | None:
    try:
        return classes_in(one_hot_as_numbers(_find(name, "train")))
    except StepkitError:
        logger.warning(f"{name} can no longer be read, so the classes count in sorted order, as if all were there.")
        return None


def _description(splits: Splits, name: Any, *, with_classes: bool) -> str:
    count = sum(each.count for each in splits.values())
    found = f"Found {count:,} image{'s' * (count != 1)} in {name}"
    if not with_classes or (classes := classes_in(splits)) is None:
        return f"{found}."
    known = list(map(str, classes))
    return f"{found}, in {len(known):,} classes: {', '.join(known[:12])}{', ...' if known[12:] else '.'}"


def _decoders_for(areas: np.ndarray) -> int:
    """Fewer threads for large images. A lock would not do, since the allocator keeps what each thread has freed."""
    return max(1, min(_DECODERS, PIXEL_LIMIT // int(areas.max(initial=1))))


def _source(
    image_set: ImageSet,
    rows: np.ndarray,
    shape: Shape,
    numbers: np.ndarray | None,
    batch_size: int,
    batching: dict[str, bool],
) -> Arrays | OwnRows:
    is_ready = image_set.pixels is not None and shape == image_set.shape

    def read(rows: np.ndarray) -> np.ndarray:
        if image_set.pixels is not None and is_ready:
            return image_set.pixels[rows]
        with ThreadPoolExecutor(_decoders_for(image_set.areas[rows])) as pool:
            return np.stack(list(pool.map(lambda row: image_set.read(row, shape), rows)))

    def labelled(pixels: Any, rows: np.ndarray) -> Any:
        return pixels if numbers is None else (pixels, numbers[rows])

    if is_ready and len(rows) == image_set.count:
        return Arrays(labelled(image_set.pixels, rows), batch_size, **batching)
    if len(rows) * math.prod(shape) > _MEMORY_BYTES:
        return OwnRows(Arrays(rows, batch_size, **batching), lambda rows: labelled(read(rows), rows))
    pixels = np.empty((len(rows), *shape), np.uint8)
    for start in with_progress("reading images", range(0, len(rows), _CHUNK), len(rows), stride=_CHUNK):
        pixels[start : start + _CHUNK] = read(rows[start : start + _CHUNK])
    return Arrays(labelled(pixels, rows), batch_size, **batching)
