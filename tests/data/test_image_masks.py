"""Masks as tools really save them."""

import numpy as np
import pytest
from PIL import Image

import stepkit

NUMBERS = np.repeat(np.array([[0, 1, 3, 200]], np.uint8), 6, axis=0)
SHAPE = np.where(NUMBERS > 1, 255, 0).astype(np.uint8)
BLACK, WHITE = np.zeros_like(SHAPE), np.full_like(SHAPE, 255)


def read(tmp_path, files, folder="maps", photo=None, **options):
    for each in ("photos", folder):
        (tmp_path / each).mkdir()
    for name, mask in files.items():
        Image.new("RGB", (4, 6)).save(f"photos/{name[0]}.jpg", **photo or {})
        (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(f"{folder}/{name}", lossless=True)
    return next(stepkit.endless(stepkit.images(("photos", folder), 9, **{"shuffle": False, "masks": 1, **options}), 0))


def with_palette(numbers, colours):
    image = Image.fromarray(numbers)
    image.putpalette(colours)
    return image


@pytest.mark.parametrize(
    ("right", "files"),
    [
        (
            NUMBERS,
            {
                "a.png": np.dstack([NUMBERS] * 3),
                "b.webp": NUMBERS,
                "c.gif": NUMBERS,
                "d.png": with_palette(NUMBERS, [each for n in range(256) for each in (n, 0, 9)]),
                "e.png": np.dstack([NUMBERS] * 3 + [WHITE]),
                "f.png": np.dstack([NUMBERS] * 3 + [BLACK]),
                "g.png": np.dstack([np.where(NUMBERS, NUMBERS, WHITE), WHITE * (NUMBERS > 0)]),
            },
        ),
        (SHAPE, {"a.png": np.dstack([BLACK] * 3 + [SHAPE]), "b.png": np.dstack([WHITE] * 3 + [SHAPE]), "c.gif": SHAPE}),
    ],
)
def test_one_mask_gives_the_same_numbers_however_it_is_saved(tmp_path, caplog, right, files):
    _, masks = read(tmp_path, files, folder="photos/masks")
    np.testing.assert_array_equal(masks, np.stack([right[..., None]] * len(files)), strict=True)
    assert not caplog.text


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.jpg": SHAPE}, {}, "a.jpg is a mask saved as a JPEG"),
        ({"a.png": SHAPE > 0, "b.png": SHAPE}, {}, "#ffffff is stored as 1 in maps/a.png and as 255 in maps/b.png"),
        (
            {"a.png": with_palette(SHAPE // 255, [0, 0, 0, 9, 0, 0]), "b.png": with_palette(BLACK, [9, 0, 0])},
            {},
            "number their classes differently",
        ),
        ({"a.png": NUMBERS.astype(np.uint16)}, {"masks": None}, "which become black. For their class numbers, pass"),
    ],
)
def test_masks_that_would_mislead_get_a_warning(tmp_path, caplog, files, options, message):
    read(tmp_path, files, **options)
    assert message in caplog.text


def test_a_photo_may_be_turned_by_its_xmp(tmp_path, caplog):
    photos, masks = read(tmp_path, {"a.png": NUMBERS.T}, photo={"xmp": b'<x tiff:Orientation="6"/>'})
    assert photos.shape[1:3] == masks.shape[1:3] == (4, 6) and not caplog.text
