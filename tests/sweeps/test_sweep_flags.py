"""From the words of a command to its trials, and to their names."""

import enum
import os
import re
import shlex
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pytest

from stepkit import Options, StepkitError
from stepkit.base.options import override
from stepkit.cli.flags import parse_flags
from stepkit.sweeps.names import name_for
from stepkit.sweeps.quoting import as_typed
from stepkit.sweeps.space.axes import axes_of
from stepkit.sweeps.space.ranges import Range
from stepkit.sweeps.space.space import Space


class Norm(enum.Enum):
    batch = enum.auto()
    layer = enum.auto()


@dataclass(frozen=True)
class Adam:
    beta: float = 0.9


@dataclass(frozen=True)
class Lion:
    beta: float = 0.9


@dataclass(frozen=True)
class Model:
    width: int = 8
    heads: int = 4
    bias: bool = True

    def __post_init__(self):
        if self.width % self.heads:
            raise ValueError("the heads must divide the width")


@dataclass(frozen=True)
class Config:
    lr: float = 1
    widths: tuple[int, ...] = (4,)
    betas: tuple[float, float] = (0.9, 0.99)
    tags: tuple[str, ...] = ()
    augment: bool = False
    shuffle: bool | None = None
    note: str = ""
    data: Path | None = None
    norm: Norm = Norm.batch
    pieces: int | Literal["auto"] = 1
    keep: float = 0.5
    model: Model = field(default_factory=Model)


@dataclass(frozen=True)
class WithAChoice:
    lr: float = 1
    rule: Adam | Lion = field(default_factory=Adam)


def parse(words, config):
    changes, config = parse_flags(words, Options(), config, prog="train", description="")
    return config, override(Options(), **changes)


def space(line, config=None, is_search=False):
    config = config or Config()
    return Space(axes_of(shlex.split(line), config, is_search=is_search), lambda words: parse(words, config))


def grid(line, config=None):
    return space(line, config).grid({})


@pytest.mark.parametrize(
    ("line", "key", "values"),
    [
        ("--lr 1e-3 0.001 .01 1E-2", "config.lr", [0.001, 0.01]),
        ("--lr -1 -1e-3 -.5 -inf", "config.lr", [-1, -0.001, -0.5, "-inf"]),
        ("--lr=1 2 --config.lr 3,4", "config.lr", [1, 2, 3, 4]),
        ("--widths 4,8 16 [1,2] 4,8,", "config.widths", [[4, 8], [16], [1, 2]]),
        ("--widths 4 8 --widths 16 --widths", "config.widths", [[4, 8], [16], []]),
        ("--betas .5 .9 .9 .99", "config.betas", [[0.5, 0.9], [0.9, 0.99]]),
        ("--tags a,b c --tags d", "config.tags", [["a,b", "c"], ["d"]]),
        ("--augment true False", "config.augment", [True, False]),
        ("--no-augment --augment", "config.augment", [False, True]),
        ("--model.no-bias yes no", "config.model.bias", [False, True]),
        ("--shuffle true none False", "config.shuffle", [True, None, False]),
        ("--note 'a b' '' a,b 1..2 --note=--x --note=-y", "config.note", ["a b", "", "a,b", "1..2", "--x", "-y"]),
        ("--data ../a ./../a None", "config.data", ["../a", None]),
        ("--norm layer,batch", "config.norm", ["layer", "batch"]),
        ("--pieces auto 2..3", "config.pieces", ["auto", 2, 3]),
        ("--keep .1 .2 --options.keep 3", "config.keep", [0.1, 0.2]),
        ("--options.keep 1 2 --keep .3", "options.keep", [1, 2]),
        ("--seed 0..2 1", "options.seed", [0, 1, 2]),
        ("--fused_kernels off on", "options.fused_kernels", [False, True]),
        ("--devices gpu:0 gpu:0,1", "options.devices", ["gpu:0", "gpu:0,1"]),
    ],
)
def test_several_values(line, key, values):
    assert [trial.values for trial in grid(line)] == [{key: each} for each in values]


def test_single_values_mean_what_they_do_for_train():
    line = "--widths 4 8 --betas .1 .2 --augment --note a,b --tags x y --epochs 3 --silence broadcast made-anew"
    first, second = grid(f"{line} --lr 1 2")
    assert [parse(each.words, Config()) for each in (first, second)] == [
        parse([*line.split(), "--lr", lr], Config()) for lr in "12"
    ]


def test_the_flags_of_the_whole_sweep_reach_no_trial():
    assert grid("--run-dir a --fresh --max-time 1h --lr 1")[0].words == ("--lr", "1")
    assert grid("--no-fresh --max-time None")[0].words == ("--no-fresh", "--max-time", "None")


def test_the_seeds_are_innermost():
    trials = grid("--seed 0 1 --lr 1 2")
    assert [(each.values["config.lr"], each.options.seed) for each in trials] == [(1, 0), (1, 1), (2, 0), (2, 1)]


def test_files_are_values_too_and_flags_win_over_them():
    for name, text in {"a": "lr = 2\nnote = 'a'", "b": "lr = 3\nepochs = 4", "c": "lr = 2.0\nnote = 'c'"}.items():
        Path(f"{name}.toml").write_text(text)
    found = space("--config a.toml b.toml c.toml --note x")
    assert [(each.values, each.settings["config.lr"]) for each in found.grid({})] == [
        ({"file": "a.toml"}, 2),
        ({"file": "b.toml"}, 3),
    ]
    assert found.varying == {"config.lr", "options.epochs"}


def test_a_choice_between_dataclasses():
    trials = grid("--lr 2 rule:adam rule:lion --rule.beta .1 .2", WithAChoice())
    rules = [parse(each.words, WithAChoice())[0].rule for each in trials]
    assert rules == [Adam(0.1), Adam(0.2), Lion(0.1), Lion(0.2)]
    assert trials[3].values == {"choice.rule": "lion", "config.rule.beta": 0.2}


def test_values_that_do_not_go_together_are_only_that_trial_s_fault():
    trials = grid("--model.width 6 8 --model.heads 4 3")
    assert [bool(each.refusal) for each in trials] == [True, False, False, True]
    assert "the heads must divide the width" in trials[0].refusal


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--learning-rate 1 2", "Did you mean '--lr'"),
        ("--lr 1 2 -x", "no flag -x"),
        ("1 --lr 2", "'1' belongs to no flag"),
        ("--epochs 1 -1", "epochs is -1"),
        ("--augment maybe", "Give true, false or both"),
        ("--lr 0..1", "Add --trials N"),
        ("--lr 1..0", "the lower one first"),
        ("--lr 0...1", "Write a range as"),
        ("--lr 0..1e999", "finite"),
        ("--lr log:0..1", "above 0"),
        ("--epochs 1..2.5", "whole numbers"),
        ("--seed 0..99999", "Give each seed"),
        ("--best min:a max:a", "one --best for all"),
        ("--run-dir a b", "Give it one value"),
        ("--seed 0..21 --epochs 1..22 --pieces 1..22", "10,648 trials"),
    ],
)
def test_what_is_refused(line, message):
    with pytest.raises(StepkitError, match=re.escape(message)):
        grid(line)


def test_a_wrong_value_gets_the_error_of_train_once(capsys):
    with pytest.raises(SystemExit, match="2"):
        grid("--lr 1 fast --seed 0 1")
    assert capsys.readouterr().err.count("'fast'") == 1


def test_a_pipe_is_refused_as_the_config():
    os.mkfifo("pipe")
    with pytest.raises(StepkitError, match="each trial reads it anew"):
        grid("--config pipe --lr 1 2")


def test_ranges():
    axes = space("--lr log:1e-5..1e-2 --keep=-1..1 --model.width 4..8 --seed 1..2", is_search=True).axes
    assert [each.range for each in axes] == [
        Range(1e-5, 1e-2, is_log=True, is_whole=False),
        Range(-1, 1, is_log=False, is_whole=False),
        Range(4, 8, is_log=False, is_whole=True),
        None,
    ]
    assert axes[0].range.rounded(0.000123456789) == 0.0001235
    assert Range(0.999, 0.9999, False, False).rounded(0.999123456) == 0.9991235
    assert Range(0, 0.99999, False, False).rounded(0.99998) == 0.99999
    with pytest.raises(StepkitError, match="one range, or only values"):
        space("--lr 0..1 5", is_search=True)


def test_the_secrets_of_a_url_are_in_no_setting():
    first, second = grid("--note s3://me:hunter22@b/a s3://me:hunter33@b/a")
    assert "hunter" not in repr([first.settings, first.values, second.values]) + as_typed(first.words)


def test_names_are_readable_and_the_same_in_any_order():
    values = {"options.seed": 1, "config.widths": [4, 8], "config.lr": -1e-05, "config.augment": True}
    names = {name_for(each, lambda _: False) for each in (values, dict(reversed(values.items())))}
    assert names == {"augment=True,lr=-1e-05,widths=4_8,seed=1"}
    assert name_for({"config.seed": 1, "options.seed": 2}, lambda _: False) == "options.seed=2,seed=1"
    assert name_for({"config.a": 1}, {"a=1", "a=1+2"}.__contains__) == "a=1+3"


ODD = [
    "a b",
    "a/b",
    "a_b",
    "../..",
    "..",
    "*",
    "[x]",
    "$(x)",
    "'",
    '"',
    "\\",
    "a\nb",
    "\x1b[2J",
    "é",
    "猫",
    "x" * 300,
    "",
]


def test_names_are_safe_and_distinct():
    names = [name_for({"config.note": each}, lambda _: False) for each in ODD]
    names += [name_for({f"config.field{each}": last * each for each in range(60)}, lambda _: False) for last in (1, 2)]
    assert len(set(names)) == len(names)
    assert [each for each in names if not re.fullmatch(r"\w[\w.,=+-]{,199}", each, re.ASCII)] == []


def test_a_shell_reads_the_command_back():
    line = as_typed(["printf", r"%s\0", *ODD, "a'\\\tb1"])
    assert line.isprintable()
    said = subprocess.run(["bash", "-c", line], capture_output=True, check=True).stdout.decode()
    assert said.split("\0")[:-1] == [*ODD, "a'\\\tb1"]


def test_every_trial_logs_to_all_the_trackers():
    (axis,) = axes_of(["--log", "mlflow", "--log", "wandb"], Config(), is_search=False)
    assert axis.values == (("--log", "mlflow", "--log", "wandb"),)
