"""Flags, and config fields that are named like them."""

import dataclasses
import re
import shlex
from pathlib import Path

import pytest
import tensorflow as tf
from steps import Line, fit, floats

from stepkit import Options, StepkitError
from stepkit.base.options import OPTION_NAMES
from stepkit.cli.commands import bench, check
from stepkit.cli.flags import parse_flags
from stepkit.cli.main import main
from stepkit.cli.parsing import first_operand, parse_command


def config_with(**fields):
    kind = dataclasses.make_dataclass("Config", [(name, type(value)) for name, value in fields.items()], frozen=True)
    return kind(**fields)


def parsed(line, config=None, **options):
    changes, config = parse_flags(shlex.split(line), Options(**options), config, prog="train", description="")
    return changes, config and dataclasses.asdict(config)


def test_only_what_is_typed_changes_even_if_it_is_the_default():
    assert parsed("", epochs=2, restore=["a"], run_dir=Path("a"), max_time=1.5) == ({}, None)
    assert parsed("--epochs 2 --keep=5 --no_fused_kernels", epochs=2, steps=9)[0] == {
        "epochs": 2,
        "keep": 5,
        "fused_kernels": False,
    }
    Path("a.toml").write_text("fresh = true\nbest = 'min:loss'\nepochs = 3")
    assert parsed("--no-fresh --config=a.toml --best None --steps 1")[0] == {"fresh": False, "best": None, "steps": 1}


def test_each_kind_of_option_has_both_forms():
    values = {"devices": "cpu:2", "plan": "xla", "seed": 1, "run_dir": "a", "save_every": "10m", "max_time": 1.5}
    for prefix in ("--", "--options."):
        assert parsed(" ".join(f"{prefix}{name} {value}" for name, value in values.items()))[0] == values
    assert parsed("--devices cpu", devices=tf.distribute.get_strategy())[0] == {"devices": "cpu"}


@pytest.mark.slow
def test_a_field_keeps_the_flag_and_the_key_of_any_option():
    for name in (*OPTION_NAMES, "config"):
        Path("a.toml").write_text(f"{name} = 'filed'")
        assert parsed(f"--{name} typed", config_with(**{name: ""})) == ({}, {name: "typed"})
        assert parsed("--options.config a.toml", config_with(**{name: ""})) == ({}, {name: "filed"})


def test_the_option_stays_reachable(capsys):
    config = config_with(seed=0.5, fused_kernels=True, no_fresh=False, help="", width=1)
    line = "--seed 1.5 --options.seed 7 --options.no-fused-kernels --no-fresh --options.fresh --options.keep 2"
    assert parsed(line + " --config.help me --config.width 3", config) == (
        {"seed": 7, "fused_kernels": False, "fresh": True, "keep": 2},
        {"seed": 1.5, "fused_kernels": True, "no_fresh": True, "help": "me", "width": 3},
    )
    assert parsed("--no-fused-kernels", config) == ({}, dataclasses.asdict(config) | {"fused_kernels": False})
    Path("a.toml").write_text("seed = 2.5\n[options]\nseed = 8")
    assert parsed("--config a.toml", config) == ({"seed": 8}, dataclasses.asdict(config) | {"seed": 2.5})
    with pytest.raises(SystemExit, match="0"):
        parsed("--help", config)
    shown = capsys.readouterr().out
    assert re.search(r"--options.seed INT\W+Seed of the first", shown) and "--options.keep" not in shown

    run = fit(lambda _: Line(), [floats(1)], config=config_with(epochs=9), epochs=2)
    assert len(run.history) == 2


def test_a_nested_field_may_be_called_options():
    config = config_with(options=config_with(seed=1, size=1))
    Path("a.toml").write_text("[options]\nsize = 4\nkeep = 2")
    assert parsed("--options.seed 2 --seed 3 --config a.toml", config) == (
        {"seed": 3, "keep": 2},
        {"options": {"seed": 2, "size": 4}},
    )


@pytest.mark.slow(every_version=True)
def test_wrong_flags_get_a_short_and_printable_error(capsys):
    config = config_with(rate=0.1, model=config_with(width=1))
    for line, message in [
        ("--model.widht 3", "Did you mean '--model.width'"),
        ("--rate 1 2", "'2' belongs to no flag"),
        ("--rate=" + "9" * 5000, "more than 300 digits"),
        ("--epochs " + "9" * 5000, "more than 300 digits"),
        ("--\x1b[2J", r"no flag --\x1b[2J"),
    ]:
        with pytest.raises(StepkitError, match=re.escape(message)):
            parsed(line, config)
    for flag in ("--rate", "--plan", "--options.seed", "--config.rate"):
        with pytest.raises(SystemExit, match="2"):
            parsed(f"{flag} \x1b[2J{'x' * 50_000}", config)
        error = capsys.readouterr().err
        assert flag in error and "\x1b[2J" not in error and len(error) < 3000


def test_a_commands_own_flags(capsys):
    line = shlex.split("--profile trace gan --plan a b --size 1 2 --plan c --batch-size=4 --json")
    assert first_operand(bench.Flags, line, prog="") == "gan"
    asked, others = parse_command(bench.Flags, line, ["size", "batch_size"], prog="")
    assert (asked.plan, asked.batch_size, asked.profile) == ([["a", "b"], ["c"]], [["4"]], Path("trace"))
    assert asked.json and others == ["--size", "1", "2"] and capsys.readouterr().err == ""
    assert parse_command(bench.Flags, ["gan", "--profile", "--json"], [], prog="")[0].profile == Path("profile")

    asked, others = parse_command(check.Flags, ["gan", "--json", "--config.json", "a"], ["json"], prog="")
    assert asked.json and others == ["--config.json", "a"] and "--config.json" in capsys.readouterr().err


def test_the_commands_without_a_recipe(capsys):
    assert main(["new", "--fr", "vae", "a"]) == main(["new", "b", "--from=vae"]) == main(["--vers"]) == 0
    assert Path("a.py").read_text() == Path("b.py").read_text() and "stepkit 0." in capsys.readouterr().out
    for line, message in [
        ("", "usage: stepkit"),
        ("--epochs 1", "Name a command first"),
        ("show", "Name the folder"),
        ("show --js absent other", "absent does not exist"),
        ("new c --form vae", "Did you mean '--from'"),
        ("export run --out a --format pickle", "Give keras, saved_model, tflite or onnx"),
        ("export run --out a --format SavedModel --rwa", "Did you mean '--raw'"),
    ]:
        assert main(line.split()) == 2 and message in capsys.readouterr().err
