"""Absurd input gets a quick refusal, in a short line that is safe to print."""

from dataclasses import dataclass, field
from pathlib import Path

import pytest

from stepkit import Options, StepkitError
from stepkit.cli.config_file import read_config_file
from stepkit.cli.main import main
from stepkit.store.config import as_json

DIGITS = "9" * 5000


@dataclass
class Model:
    drop_rate: float = 0.0


@dataclass
class Config:
    batch_size: int = 1
    rate: float = 0.1
    folders: tuple[Path, ...] = ()
    separator: str = ","
    extra: dict = field(default_factory=dict)
    model: Model = field(default_factory=Model)


def refusal(function, *arguments, **keywords):
    with pytest.raises(StepkitError) as caught:
        function(*arguments, **keywords)
    message = str(caught.value)
    assert message.isprintable() and len(message) < 600
    return message


def from_file(content):
    Path("a.toml").write_text(content)
    options, config = read_config_file(Path("a.toml"), Config())
    return Options(**options), config


def test_options_beyond_the_limits():
    assert "at most cpu:128" in refusal(Options, devices="CPU: 10000")
    assert "threads is 100000. Give a number below" in refusal(Options, threads=100_000)
    assert "at most 36500d" in refusal(Options, peer_timeout=10**12)
    assert r"'runs\test', which holds a control character" in refusal(Options, run_dir="runs\test")
    assert "too long" in refusal(Options, init_from="é" * 128)
    for name in ("epochs", "steps", "seed", "keep", "save_every", "max_time", "plan", "best", "devices", "run_dir"):
        for value in (10**5000, "cpu:" + DIGITS, "gpu:" + DIGITS):
            assert refusal(Options, **{name: value}).startswith(name)
    Options(devices="cpu:128", threads=1024, steps=2**63 - 1, max_time=1 / 3000, run_dir="é ü/" + "a" * 255)


def test_config_files_beyond_the_limits():
    assert "larger than 1 MiB" in refusal(read_config_file, Path("/dev/zero"), Config())
    assert "cannot be read" in refusal(read_config_file, Path("~nobody-of-that-name/a.toml"), Config())
    for content, message in [
        ("extra = " + "[" * 500 + "]" * 500, "nested more than 100 deep"),
        ("extra = " + "{a = " * 150 + "1" + "}" * 150, "nested more than 100 deep"),
        ("extra" + ".a" * 400_000 + " = 1", "nested more than 100 deep"),
        ("[extra" + " . 'a'" * 100_000 + "]", "nested more than 100 deep"),
        (f"batch_size = {DIGITS}", "more than 300 digits"),
        (f"batch_size = 0x{DIGITS}", "more than 300 digits"),
        (f"rate = {DIGITS[:400]}", "more than 300 digits"),
        (f"rate = {DIGITS}.0", "more than 300 digits"),
        (f"rate = '{'a b ' * 100_000}'", "Give a number"),
        ('"\\u001b[2J" = 1', r"unknown key '\x1b[2J'"),
        ("batch-size = 1\nbatch_size = 2", "twice: as 'batch-size' at the top, and as 'batch_size' at the top"),
        ("rate = 1\n[config]\nrate = 2", "twice: as 'rate' at the top, and as 'rate' under [config]"),
        ("[config]\nkeep = 1\n[options]\nkeep = 2", "gives keep twice"),
        ("[model]\ndrop-rate = 1\ndrop_rate = 2", "gives drop_rate twice"),
        ("rate = 1\nrate = 2\n", "twice, the second time in line 2: 'rate = 2'"),
        ('run_dir = "runs\\test"', "between single quotes"),
        ('folders = ["a", "data\\new"]', "'folders' is 'data\\new', which holds a control character"),
    ]:
        assert message in refusal(from_file, content)
    options, config = from_file("run_dir = 'runs\\test'\nseparator = \"\\t\"\nrate = inf")
    assert (options.run_dir, config.separator, config.rate) == ("runs\\test", "\t", float("inf"))


def test_configs_from_python_beyond_the_limits():
    endless = {}
    endless["again"] = [endless]
    assert "holds itself" in refusal(as_json, endless)
    assert "more than 300 digits" in refusal(as_json, Config(batch_size=10**5000))


def test_every_error_is_short_and_printable_and_keeps_its_cause_and_fix():
    for value in ("\x1b[2J\n" * 9999, "a b " * 9999):
        message = str(StepkitError(f"The name is {value}. Give another."))
        assert message.isprintable() and len(message) <= 2000
        assert message.startswith("The name is ") and message.endswith(". Give another.")
        assert str(StepkitError(message)) == message


def test_eval_refuses_too_many_devices(capsys):
    assert main(["eval", "run", "--devices", "cpu:10000"]) == 2 and "at most cpu:128" in capsys.readouterr().err


def test_a_name_too_long_for_the_disk(capsys):
    for command in ("train", "check", "bench", "eval", "predict", "export --out a", "show", "new"):
        assert main([*command.split(), "a" * 400]) == 2 and "too long" in capsys.readouterr().err
