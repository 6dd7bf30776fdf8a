"""Folders whose images belong together, such as photos and their masks."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stepkit.base.errors import StepkitError, shown
from stepkit.base.log import with_progress
from stepkit.data.images.folders import of_files
from stepkit.data.images.image_set import ImageSet, Splits
from stepkit.data.images.masks import is_in_colours
from stepkit.data.images.paired import doubts
from stepkit.data.images.paired.matching import matched_splits
from stepkit.data.images.pixels import Content, Frame, Header, Shape, frame_for, header_of_file, pixels_in_frame
from stepkit.data.images.query import ImageQuery, Key, asked_shape

Files = dict[str, list[Any]]  # By split, the path of each image, or None for one that is missing.


@dataclass(frozen=True)
class _Side:
    key: Key
    folder: Path
    content: Content
    size: Any
    channels: Any


def in_paired_folders(query: ImageQuery, *, needs_partners: bool) -> list[tuple[Splits, Shape]]:
    """For each folder its images, in one order, and their shape in a batch. The first decides the crop."""
    sides = _sides_of(query)
    matches = matched_splits([each.folder for each in sides], query.split, needs_partners=needs_partners)
    files: list[Files] = [{split: each.first for split, each in matches.items()}]
    files += ({split: each.others[at] for split, each in matches.items()} for at in range(len(sides) - 1))
    paths = [path for side in files for split in side.values() for path in split if path]
    headers = {path: header_of_file(path) for path in with_progress("checking images", paths, len(paths))}
    first = {
        split: of_files(each.folder, each.first, [headers[path].shape for path in each.first])
        for split, each in matches.items()
    }
    usual = next(at for at, path in enumerate(files[0]["train"]) if headers[path].shape[:2] == first["train"].shape[:2])
    shapes = [
        _shape(side, its["train"], headers, usual, first["train"].shape) for side, its in zip(sides, files, strict=True)
    ]
    frames = {split: [frame_for(headers[path].shape, shapes[0]) for path in files[0][split]] for split in first}
    for side, its, shape in zip(sides, files, shapes, strict=True):
        _warn_of_doubts(side, files[0], its, headers, shape.channels)
    return [
        ({split: _framed(first[split], its[split], headers, frames[split], side.content) for split in first}, shape)
        for side, its, shape in zip(sides, files, shapes, strict=True)
    ]


def _sides_of(query: ImageQuery) -> list[_Side]:
    names = query.names
    if not names or not all(isinstance(each, str | os.PathLike) and str(each) for each in names.values()):
        raise StepkitError(f'images was given {shown(query.name)}. To pair folders, name each: ("photos", "masks").')
    masks = [] if query.masks is None else query.masks if isinstance(query.masks, tuple | list) else [query.masks]
    _require_keys("masks", masks, names)
    channels: Any = query.channels
    if isinstance(channels, tuple | list):
        if len(channels) != len(names):
            raise StepkitError(f"channels is {shown(channels)}. Give one number, or one for each of the folders.")
        channels = dict(zip(names, channels, strict=True))
    elif not isinstance(channels, Mapping):
        channels = {key: channels for key in names if key not in masks}
    sizes = query.size if isinstance(query.size, Mapping) else dict.fromkeys(names, query.size)
    _require_keys("channels", list(channels), names)
    _require_keys("size", list(sizes), names)

    def content(key: Key) -> Content:
        return "mask" if key in masks else "either" if query.masks is None and key != next(iter(names)) else "picture"

    return [
        _Side(key, Path(name).expanduser(), content(key), sizes.get(key), channels.get(key))
        for key, name in names.items()
    ]


def _require_keys(argument: str, keys: Any, names: dict[Key, Any]) -> None:
    if unknown := [each for each in keys if each not in list(names) or isinstance(each, bool)]:
        choices = ", ".join(f"{key!r} for {name}" for key, name in names.items())
        raise StepkitError(f"{argument} has {shown(unknown[0])}, which is none of the paired folders. Give {choices}.")


def _shape(side: _Side, paths: list[Any], headers: dict[Path, Header], usual: int, of_first: Shape) -> Shape:
    """By default, each side has the size that it has in a `usual` pair."""
    present = [each for each in paths if each]
    if side.content == "mask":
        in_rgb = [each for each in present if headers[each].shape.channels == 3 and headers[each].mode != "P"]
        channels = 3 if any(doubts.sampled(in_rgb, is_in_colours).values()) else 1
    else:
        channels = max((headers[each].shape.channels for each in present), default=of_first.channels)
    height, width, _ = headers[paths[usual]].shape if paths[usual] else of_first
    found = Shape(height, width, channels)
    return asked_shape(found, side.size, side.channels)


def _framed(
    first: ImageSet, paths: list[Path | None], headers: dict[Path, Header], frames: list[Frame], content: Content
) -> ImageSet:
    def read(index: int, shape: Shape) -> np.ndarray:
        path = paths[index]
        return pixels_in_frame(path, shape, frames[index], content) if path else np.zeros(shape, np.uint8)

    areas = [headers[path].shape.height * headers[path].shape.width if path else 1 for path in paths]
    return dataclasses.replace(first, read=read, areas=np.array(areas))


def _warn_of_doubts(side: _Side, first: Files, its: Files, headers: dict[Path, Header], channels: int) -> None:
    pairs = [pair for split in first for pair in zip(first[split], its[split], strict=True) if pair[1]]
    doubts.warn_of_proportions(pairs, headers)
    if side.content == "mask":
        doubts.warn_of_masks([path for _, path in pairs], headers, channels)
    elif side.content == "either":
        doubts.warn_of_unnamed_masks(side.folder, side.key, [path for _, path in pairs], headers)
