"""Other images for `eval` and `predict`, however the recipe hands their name on."""

from dataclasses import dataclass
from pathlib import Path

import pytest
from PIL import Image
from steps import Line

import stepkit
from stepkit.inference.recipe_data import recipe_data


@dataclass(frozen=True)
class Config:
    data: str | Path = "pets"
    folder: str = "pets"


@pytest.fixture(autouse=True)
def folders(in_scratch_folder):
    for folder in ("pets/cat", "pets/dog", "some/dog", "unsorted"):
        Path(folder).mkdir(parents=True)
        for index in range(4):
            Image.new("L", (2, 2), index).save(f"{folder}/{index}.png")


def read(name, split="val", holdout=0.25):
    return stepkit.images(name, 8, split=split, labels=True, holdout=holdout)


def wrapped(source):
    return stepkit.EachPass(lambda seed: [next(stepkit.endless(source, seed))])


def looked_at(make, config, *, needs_labels):
    source, names = recipe_data(stepkit.Recipe(Line, make, Config()), "data", config, needs_labels=needs_labels)
    pixels, labels = next(stepkit.endless(source, 0))
    return pixels[:, 0, 0, 0].tolist(), labels.tolist(), names


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (str, lambda config: read(config.data)),
        (str, lambda config: read(Path(config.data), "train")),
        (str, lambda config: wrapped(read(config.data, "train"))),
        (Path, lambda config: wrapped(read(config.data))),
    ],
)
def test_other_data_comes_whole_and_in_order_with_the_classes_of_the_run(kind, make):
    assert looked_at(make, Config(kind("some")), needs_labels=True)[:2] == ([0, 1, 2, 3], [1] * 4)
    names = [f"{index}.png" for index in range(4)]
    assert looked_at(make, Config(kind("unsorted")), needs_labels=False) == ([0, 1, 2, 3], [0] * 4, names)
    with pytest.raises(stepkit.StepkitError, match="has no classes"):
        looked_at(make, Config(kind("unsorted")), needs_labels=True)


@pytest.mark.parametrize("name_in", [lambda config: config.folder, lambda config: Path(config.folder)])
def test_a_field_of_another_name_needs_no_classes_to_predict(name_in):
    found = looked_at(lambda config: read(name_in(config), "train", 0), Config(folder="unsorted"), needs_labels=False)
    assert found == ([0, 1, 2, 3], [0] * 4, [f"{index}.png" for index in range(4)])


def test_a_fixed_name_keeps_its_holdout_and_gives_its_files():
    pixels, _, names = looked_at(lambda config: read("pets", "train"), Config(), needs_labels=False)
    assert len(names) == 6 and names == sorted(names) and pixels == [int(Path(each).stem) for each in names]


def test_a_rebuilt_name_with_a_wrapped_source_is_not_read_amiss_in_silence(caplog):
    def make(config):
        return wrapped(read(Path(config.data)))

    looked_at(make, Config("some"), needs_labels=True)
    assert "Hand config.data to stepkit.images unchanged" in caplog.text
    with pytest.raises(stepkit.StepkitError, match="has no classes"):
        looked_at(make, Config("unsorted"), needs_labels=False)
