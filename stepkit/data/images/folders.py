"""A folder of images, as people keep one."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stepkit.base.errors import StepkitError, listing, some_of
from stepkit.base.log import logger, with_progress
from stepkit.data.images.image_set import ImageSet, Splits, splits_to_read
from stepkit.data.images.pixels import SUFFIXES, Shape, pixels_of_file, shape_of_file

_SYSTEM_NAMES = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "thumbs.db", "desktop.ini"}
_SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}


def in_folder(folder: Path, split: str) -> Splits:
    found = split_folders(folder)
    return {each: _image_set(found[each]) for each in splits_to_read(found, split)}


def split_folders(folder: Path) -> dict[str, Path]:
    inside = {each.name.lower(): each for each in _entries(folder) if each.is_dir()}
    # Reversed, so that the first of a split's names wins.
    found = {each: inside[name] for each, names in _SPLIT_NAMES.items() for name in reversed(names) if name in inside}
    if "train" not in found or inside.keys() - {name for names in _SPLIT_NAMES.values() for name in names}:
        return {"train": folder}
    return found


def image_files(folder: Path) -> list[Path]:
    files = list(_files(folder, set()))
    paths = [each for each in files if each.suffix.lower() in SUFFIXES]
    others = Counter(each.suffix.lower() or each.name for each in files if each.suffix.lower() not in SUFFIXES)
    if not paths:
        held = f" It holds only: {some_of(sorted(others), 5)}." if others else ""
        raise StepkitError(f"{folder} holds no images.{held} Give a folder of PNG, JPEG, WebP, TIFF, GIF or BMP files.")
    if others:
        logger.warning(
            f"Left out of {folder}, as no images: {listing(f'{n:,} {kind}' for kind, n in others.most_common(5))}."
        )
    return paths


def of_files(folder: Path, paths: list[Path], shapes: list[Shape]) -> ImageSet:
    (height, width, _), _ = Counter(shapes).most_common(1)[0]
    places = [each.relative_to(folder).parts for each in paths]
    loose = next((each[0] for each in places if len(each) == 1), None)
    return ImageSet(
        count=len(paths),
        shape=Shape(height, width, max(each.channels for each in shapes)),
        read=lambda index, shape: pixels_of_file(paths[index], shape),
        areas=np.array([each.height * each.width for each in shapes]),
        labels=None if loose else np.array([each[0] for each in places]),
        why_unlabelled=f"{loose} lies in no subfolder. Put each class in a subfolder of its own",
        names=["/".join(each) for each in places],
    )


def _image_set(folder: Path) -> ImageSet:
    paths = image_files(folder)
    return of_files(folder, paths, list(map(shape_of_file, with_progress("checking images", paths, len(paths)))))


def _files(folder: Path, visited: set[str]) -> Iterator[Path]:
    """It follows links, and enters each folder once."""
    visited.add(os.path.realpath(folder))
    for each in _entries(folder):
        if not each.is_dir():
            yield each
        elif os.path.realpath(each) not in visited:
            yield from _files(each, visited)


def _entries(folder: Path) -> list[Path]:
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise StepkitError(f"{folder} cannot be read: {error.strerror}. Mend its permissions.") from None
    return [each for each in entries if not each.name.startswith(".") and each.name.lower() not in _SYSTEM_NAMES]
