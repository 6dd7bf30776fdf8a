"""The class numbers of a mask, in the forms in which tools save one."""

from pathlib import Path

import numpy as np
from PIL import Image

from stepkit.base.errors import StepkitError


def class_numbers(image: Image.Image, path: Path, channels: int) -> Image.Image:
    """The numbers as they are stored: a palette's indices, not its colours. Three channels keep the colours."""
    if channels == 3 and image.mode != "F" and not image.mode.startswith("I"):
        return image.convert("RGB")
    if is_in_colours(image):
        raise StepkitError(f"{path} is a mask in colours, which are no class numbers. Give its folder 3 channels.")
    # A GIF always has a palette, in an order that its encoder chose.
    values = np.asarray(image.convert("L")) if _is_grey_gif(image) else _first_band(image)
    if not np.array_equal(numbers := values.astype(np.uint8), values):
        raise StepkitError(
            f"{path} is a mask with values from {values.min()} to {values.max()}, but a batch holds whole numbers "
            "from 0 to 255. Number the classes anew, or load them with stepkit.OwnRows."
        )
    return Image.fromarray(numbers).convert("RGB" if channels == 3 else "L")


def is_in_colours(image: Image.Image) -> bool:
    """Many tools save grey as RGB, and WebP has nothing else."""
    return len(image.getbands()) >= 3 and not _is_grey(np.asarray(image.convert("RGBA")))


def numbering_of(image: Image.Image) -> frozenset[tuple[int, bytes]]:
    """Each class number that a palette or a single bit stands for, with its colour."""
    if image.mode not in ("1", "L", "P") or _is_grey_gif(image):
        return frozenset()
    numbers, colours = np.asarray(image).astype(np.uint8).ravel(), np.asarray(image.convert("RGBA")).reshape(-1, 4)
    return frozenset((int(numbers[at]), colours[at, :3].tobytes()) for at in np.unique(numbers, return_index=True)[1])


def _is_grey(rgba: np.ndarray) -> bool:
    return bool(((rgba[..., 1:3] == rgba[..., :1]) | (rgba[..., 3:] == 0)).all())


def _is_grey_gif(image: Image.Image) -> bool:
    return image.format == "GIF" and _is_grey(np.asarray(image.convert("RGBA")))


def _first_band(image: Image.Image) -> np.ndarray:
    """What is transparent is 0. A shape that is painted in black on that would be too, so it has its opacity."""
    values = np.atleast_3d(np.asarray(image))
    shades, opacity = values[..., 0], values[..., -1]
    # Some tools leave all of the alpha channel at 0.
    if image.mode not in ("LA", "RGBA") or opacity.all() or (not opacity.any() and np.ptp(shades)):
        return shades
    visible = shades * (opacity > 0)
    return visible if visible.any() else opacity
