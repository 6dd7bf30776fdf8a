"""`stepkit.images` on paired folders, and in order."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from steps import Line

import stepkit
from stepkit import StepkitError
from stepkit.data.images import batching
from stepkit.inference.recipe_data import recipe_data

PAIR = ("photos", "maps")


def save(path, values, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (values if isinstance(values, Image.Image) else Image.fromarray(values)).save(path, **options)


def make_pairs(names, folders=PAIR, start=0):
    """A photo of the shade n has a map of the shade n + 100."""
    for shade, name in enumerate(names, start):
        save(f"{folders[0]}/{name}.bmp", Image.new("RGB", (4, 4), (shade,) * 3))
        save(f"{folders[1]}/{name}.png", Image.new("L", (4, 4), shade + 100))


def first_batch(source):
    return next(stepkit.endless(source, 0))


def read(name=PAIR, **options):
    return first_batch(stepkit.images(name, 1000, **{"shuffle": False, **options}))


def shades(*sides):
    return [side[:, 0, 0, 0].tolist() for side in sides]


def test_only_train_is_shuffled_unless_told():
    make_pairs(f"{split}/{n:02}" for split in ("train", "val") for n in range(12))
    for split, shuffle, is_sorted in [("train", None, 0), ("train", False, 1), ("val", None, 1), ("val", True, 0)]:
        (found,) = shades(read("photos", split=split, shuffle=shuffle))
        assert len(found) == 12 and (found == sorted(found)) == is_sorted


@pytest.mark.parametrize("is_streamed", [False, True])
def test_pairs_stay_together_through_a_shuffle_and_a_holdout(monkeypatch, is_streamed):
    make_pairs(["a", "a-b", "a.b", *(f"deep/{n}" for n in range(9))])
    monkeypatch.setattr(batching, "_MEMORY_BYTES", 9 * 16 * 4 - is_streamed)  # Both sides count.
    source = stepkit.images(PAIR, 32, holdout=0.25)
    assert isinstance(source, stepkit.OwnRows) == is_streamed
    photos, maps = first_batch(source)
    assert (photos.shape, maps.shape) == ((9, 4, 4, 3), (9, 4, 4, 1))
    trained, held = shades(photos, maps - 100), shades(*read(holdout=0.25, split="val"))
    assert trained[0] == trained[1] != sorted(trained[0]) and held[1] == [each + 100 for each in held[0]]
    assert sorted(trained[0] + held[0]) == list(range(12))


def test_names_match_as_people_have_them():
    for shade, (photo, its_map) in enumerate([("IMG.1.JPG", "IMG.1.png"), ("\xe9/\xfc.Jpeg", "\xe9/\xfc.TIF")]):
        save(f"photos/{unicodedata.normalize('NFD', photo)}", Image.new("L", (4, 4), shade))
        save(f"maps/{its_map}", Image.new("L", (4, 4), shade + 100))
    for stray in ("photos/._IMG.1.JPG", "maps/Thumbs.db", "maps/IMG.1.json"):
        Path(stray).touch()
    assert shades(*read([Path("photos"), "maps"])) == [[0, 1], [100, 101]]


def test_a_dict_gives_dicts_with_splits_classes_and_a_form_for_each_side():
    make_pairs(["train/cat/a", "train/dog/a", "val/dog/b"])
    Path("maps/val").rename("maps/Validation")
    batch, labels = read({"x": "photos", "y": "maps"}, split="val", labels=True, size={"x": 2}, channels=(1, 3))
    assert {key: value.shape for key, value in batch.items()} == {"x": (1, 2, 2, 1), "y": (1, 4, 4, 3)}
    assert (shades(batch["x"], batch["y"]), labels.tolist()) == ([[2], [102]], [1])


@pytest.mark.parametrize("scale", [(1, 1), (2, 2), (3, 1)])
def test_both_sides_get_the_same_crop(scale, caplog):
    scene = np.arange(4 * 12, dtype=np.uint8).reshape(4, 12)
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held on its side.
    save("photos/a.png", np.rot90(scene), exif=exif)
    save("maps/a.png", scene.repeat(scale[0], 0).repeat(scale[1], 1))
    for side in read(size=4, masks=1):
        np.testing.assert_array_equal(side[0, :, :, 0], scene[:, 4:8])
    assert ("photos/a.png is 12 x 4, and maps/a.png is 12 x 12" in caplog.text) == (scale == (3, 1))
    assert [side.shape[1:3] for side in read()] == [(4, 12), (4 * scale[0], 12 * scale[1])]


def with_palette(numbers):
    image = Image.fromarray(numbers)
    image.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    return image


@pytest.mark.parametrize(
    "stored", [lambda x: x, with_palette, lambda x: x.astype(np.uint16), lambda x: x > 0, lambda x: np.dstack([x] * 3)]
)
def test_a_mask_keeps_its_class_numbers(stored):
    numbers = np.random.default_rng(0).choice(np.array([0, 1, 20, 255], np.uint8), (9, 9))
    save("photos/a.png", numbers)
    save("maps/a.png", mask := stored(numbers))
    expected = {0, 1} if np.asarray(mask).dtype == bool else {0, 1, 20, 255}
    for size in (6, 20):
        photo, found = read(size=size, masks=1, channels=3 if np.ndim(mask) == 2 else {0: 3, 1: 1})
        assert found.shape == (1, size, size, 1) and set(found.flat) == expected and len(set(photo.flat)) > 4


def test_few_colours_are_not_blended_unless_told(caplog):
    for folder in PAIR:
        save(f"{folder}/a.png", with_palette(np.eye(9, dtype=np.uint8) * 7))
    assert [len(set(side[..., 0].flat)) > 2 for side in read(size=6)] == [True, False]
    assert "For their class numbers, pass masks=1" in caplog.text
    np.testing.assert_array_equal(*read(size=6, masks=[]))


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        ({"photos/c.png": 0, "maps/c_mask.png": 0}, {}, "photos/c.png has no partner in maps. maps/c_mask.png has no"),
        ({f"maps/{n}.png": 0 for n in range(7)}, {}, "maps/4.png and 2 more have no partner in photos"),
        ({"maps/a.tif": 0}, {}, "maps/a.png and maps/a.tif have the same name"),
        ({"b/train/a.png": 0, "b/val/a.png": 0}, {"name": ("photos", "b")}, "no splits, but b has the splits train"),
        ({"maps/a.png": 300}, {"masks": 1}, "maps/a.png is a mask with values from 300 to 300"),
        ({}, {"name": ("photos", "map")}, "no folder map. Did you mean 'maps'"),
        ({}, {"name": ()}, "To pair folders, name each"),
        ({}, {"name": ("photos", None)}, "To pair folders, name each"),
        ({}, {"masks": "maps"}, "Give 0 for photos, 1 for maps"),
        ({}, {"size": {2: 8}}, "size has 2, which is none"),
        ({}, {"channels": (1, 1, 1)}, "one for each of the folders"),
        ({}, {"channels": (3, 2)}, "1 or 3 channels"),
        ({}, {"name": "maps", "masks": 0}, "masks is for paired folders"),
        ({}, {"shuffle": "no"}, "Give True or False"),
    ],
)
def test_what_cannot_be_paired_is_named(extra, options, message):
    make_pairs("ab")
    for path, value in extra.items():
        save(path, np.full((4, 4), value, np.uint16))
    with pytest.raises(StepkitError, match=message):
        read(**options)


def test_colours_are_no_class_numbers():
    for folder in PAIR:
        save(f"{folder}/a.png", Image.new("RGB", (4, 4), (128, 0, 64)))
    assert read(masks=1, size=3)[1][0, 0, 0].tolist() == [128, 0, 64]
    with pytest.raises(StepkitError, match="is a mask in colours"):
        read(masks=1, channels=(3, 1))


@dataclass(frozen=True)
class Config:
    data: str = "old"
    folders: tuple[str, str] = ("old/photos", "old/maps")


@pytest.mark.parametrize(
    "names",
    [
        lambda config: config.folders,
        lambda config: (f"{config.data}/photos", Path(config.data, "maps")),
    ],
)
def test_eval_takes_other_pairs_whole_and_predict_needs_no_partners(names, caplog):
    def looked_at(root, *, needs_labels):
        recipe = stepkit.Recipe(Line, lambda config: stepkit.images(names(config), 8, holdout=0.25, masks=1), Config())
        config = Config(root, (f"{root}/photos", f"{root}/maps"))
        source, files = recipe_data(recipe, "data", config, needs_labels=needs_labels)
        return *shades(*first_batch(source)), files

    make_pairs("abcd", ("old/photos", "old/maps"))
    make_pairs("ef", ("new/photos", "new/maps"), start=4)
    make_pairs("gh", ("bare/photos", "elsewhere"), start=6)
    assert len(looked_at("old", needs_labels=True)[0]) == 3
    assert looked_at("new", needs_labels=True) == ([4, 5], [104, 105], ["e.bmp", "f.bmp"])
    assert not caplog.text
    assert looked_at("bare", needs_labels=False) == ([6, 7], [0, 0], ["g.bmp", "h.bmp"])
    assert "gets zeros for what is missing" in caplog.text
    with pytest.raises(StepkitError, match="no folder bare/maps"):
        looked_at("bare", needs_labels=True)
