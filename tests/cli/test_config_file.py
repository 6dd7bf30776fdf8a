"""Config and options from a TOML file."""

from pathlib import Path

import pytest
from processes import RECIPES

from stepkit import StepkitError
from stepkit.base.recipe_files import import_recipe
from stepkit.cli.flags import parse_flags
from stepkit.store.config import as_json


def from_file(content, *flags):
    Path("a.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    recipe = import_recipe(RECIPES / "small.py")
    options, config = parse_flags(
        ["--config", "a.toml", *flags], recipe.options, recipe.config, prog="", description=""
    )
    return options, as_json(config)


def test_a_config_file_sets_config_and_options_and_flags_win():
    content = "widths = [3, 2]\nlearning-rate = 1\nepochs = 4\n[config]\nsource = 'dataset'\nnote = 'é'\n"
    content += "[options]\nkeep = 2\n"
    options, config = from_file(content)
    assert options == {"epochs": 4, "keep": 2}
    assert config == {"widths": [3, 2], "learning_rate": 1.0, "source": "dataset", "ballast": 1, "note": "é"}
    assert from_file(("\ufeff" + content).replace("\n", "\r\n")) == (options, config)
    assert from_file(content, "--steps", "9", "--widths", "5") == ({"steps": 9, "keep": 2}, {**config, "widths": [5]})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("learning_rte = 1", "unknown key 'learning_rte'. Did you mean 'learning_rate'"),
        ("[option]\nkeep = 1", "unknown key 'option'"),
        ("epochs = '3'", "'epochs' is '3'. Give a whole number"),
        ("ballast = 2.5", "'ballast' is 2.5. Give a whole number"),
        ("fresh = 'false'", "Give true or false"),
        ("widths = 3", "'widths' is 3. Give a list"),
        ("source = 'datset'", "Did you mean 'dataset'"),
        ("note = photos", r"not valid TOML.*line 1"),
        ("keep = 1".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_wrong_config_file_names_the_key(content, message):
    with pytest.raises(StepkitError, match=message):
        from_file(content)
