"""Answers a query: finds the images, and chooses their split and their labels."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np

from stepkit.base.errors import StepkitError, listing, suggestion
from stepkit.base.log import logger
from stepkit.data.images import files
from stepkit.data.images.batching import Column, source_of
from stepkit.data.images.classes import classes_in, labels_of, one_hot_as_numbers
from stepkit.data.images.folders import in_folder
from stepkit.data.images.image_set import ImageSet, Splits
from stepkit.data.images.inspection import Inspection
from stepkit.data.images.paired.pairs import in_paired_folders
from stepkit.data.images.pixels import Shape
from stepkit.data.images.query import ImageQuery, asked_shape
from stepkit.data.sources.arrays import Arrays
from stepkit.data.sources.own_rows import OwnRows


def read_images(query: ImageQuery, inspection: Inspection | None) -> Arrays | OwnRows:
    name, for_training = " and ".join(map(str, query.names.values())), query.split == "train"
    sides, trained_on = _sides(query, inspection), _trained_on(query, inspection)
    splits = sides[0][0]
    split, rows = _choose(splits, query.split, None if trained_on else query.holdout, name)
    image_set = splits[split]
    numbers = _labels(query, splits, image_set, inspection) if query.labels else None
    if name not in files.NAMES and (for_training or inspection):
        logger.info(_description(splits, name, query))
    if splits.keys() >= {"val", "test"}:
        logger.info(f'Reading the test split of {name}. To validate on its val split, pass split="val" to images.')
    if inspection:
        inspection.names = [image_set.names[row] for row in rows] if image_set.names else inspection.names or []

    def pack(pixels: list[Any], rows: np.ndarray) -> Any:
        return query.packed(pixels) if numbers is None else (query.packed(pixels), numbers[rows])

    batched = functools.partial(
        Arrays,
        batch_size=min(query.batch_size, len(rows)),
        shuffle=not inspection and (for_training if query.shuffle is None else query.shuffle),
        drop_remainder=query.drop_remainder,
    )
    return source_of([Column(each[split], shape) for each, shape in sides], rows, pack, batched)


def _sides(query: ImageQuery, inspection: Inspection | None) -> list[tuple[Splits, Shape]]:
    if query.is_paired:
        return in_paired_folders(query, needs_partners=inspection is None or inspection.needs_labels)
    if query.masks is not None:
        raise StepkitError('masks is for paired folders, as in images(("photos", "masks"), 32, masks=1). Leave it out.')
    splits = one_hot_as_numbers(_find(str(query.name), query.split))
    return [(splits, asked_shape(splits["train"].shape, query.size, query.channels))]


def _trained_on(query: ImageQuery, inspection: Inspection | None) -> str | None:
    """The run's own data, if this is other data. Of paired folders, the first."""
    if inspection is None:
        return None
    if query.is_paired:
        names = list(map(str, query.names.values()))
        return None if (trained := list(map(inspection.in_training, names))) == names else trained[0]
    return inspection.trained_on


def _labels(query: ImageQuery, splits: Splits, image_set: ImageSet, inspection: Inspection | None) -> np.ndarray:
    if inspection and not inspection.needs_labels and _lacks_labels(image_set, query.classes):
        return np.zeros(image_set.count, np.int64)
    trained_on = _trained_on(query, inspection) if inspection and inspection.needs_labels else None
    name = next(iter(query.names.values()))
    return labels_of(splits, image_set, query.classes, name, _classes_of(trained_on) if trained_on else None)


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


def _choose(splits: Splits, split: str, holdout: float | None, name: Any) -> tuple[str, np.ndarray]:
    chosen = next(each for each in (split, "val", "test", "train") if each in splits)
    image_set = splits[chosen]
    if len(splits) > 1 or holdout is None or (not holdout and split == "train"):
        return chosen, np.arange(image_set.count)
    if not 0 < holdout < 1:
        raise StepkitError(
            f"{name} has no val or test split of its own. Give holdout a share between 0 and 1, such as 0.1."
        )
    if image_set.count < 2:
        raise StepkitError(f"{name} holds one image, so none is left for testing. Add more.")
    # Not by the run's seed: every run on this data is to be tested on the same images.
    order = np.random.RandomState(0).permutation(image_set.count)
    held = min(image_set.count - 1, math.ceil(holdout * image_set.count))
    return chosen, np.sort(order[held:] if split == "train" else order[:held])


def _classes_of(name: str) -> np.ndarray | None:
    try:
        return classes_in(one_hot_as_numbers(_find(name, "train")))
    except StepkitError:
        logger.warning(f"{name} can no longer be read, so the classes count in sorted order, as if all were there.")
        return None


def _description(splits: Splits, name: str, query: ImageQuery) -> str:
    count = sum(each.count for each in splits.values())
    found = f"Found {count:,} {'pair' if query.is_paired else 'image'}{'s' * (count != 1)} in {name}"
    if not query.labels or (classes := classes_in(splits)) is None:
        return f"{found}."
    known = list(map(str, classes))
    return f"{found}, in {len(known):,} classes: {', '.join(known[:12])}{', ...' if known[12:] else '.'}"
