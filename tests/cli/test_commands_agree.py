"""The same slip gets the same answer from each command."""

import pytest
from processes import RECIPES

from stepkit.base.recipe_files import import_recipe
from stepkit.cli.main import main
from stepkit.training.train import train_with

SMALL = RECIPES / "small.py"


@pytest.mark.parametrize(
    ("command", "typed", "meant"), [("check", "--jsno", "--json"), ("bench", "--round", "--rounds")]
)
def test_a_mistyped_flag_of_a_tool_gets_its_suggestion(command, typed, meant, capsys):
    assert main([command, str(SMALL), typed]) == 2 and f"Did you mean '{meant}'?" in capsys.readouterr().err


@pytest.mark.slow
def test_and_so_does_one_of_a_command_for_a_stored_run(capsys):
    train_with(import_recipe(SMALL), {"run_dir": "run", "steps": 1, "plan": "eager"}, SMALL)
    for line, meant in [
        ("eval run --jsno", "--json"),
        ("predict run --output p.csv", "--out"),
        ("sample run --cuont 3", "--count"),
        ("sample run --lr 3", "--learning-rate"),
    ]:
        assert main(line.split()) == 2 and f"Did you mean '{meant}'?" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["predict", "sample"])
def test_an_out_that_is_no_path_is_refused_before_the_run_is_opened(command, capsys):
    for out, cause in [("a\tb.npz", "holds a control character"), ("a" * 400, "is too long")]:
        assert main([command, "absent", "--out", out]) == 2 and cause in capsys.readouterr().err
