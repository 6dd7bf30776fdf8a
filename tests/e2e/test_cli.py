"""The command, as a user types it."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from processes import RECIPES, Command, run
from steps import checkpoints, facts

import stepkit
from stepkit.cli.main import main

SMALL = RECIPES / "small.py"
STEPKIT = [sys.executable, "-m", "stepkit"]

LINE = """
import tensorflow as tf
import stepkit

class Line(stepkit.TrainStep):
    def train(self, x):
        return {"[bold]x[/nothing]": x}

recipe = stepkit.Recipe(Line, [1.0, 2.0])
"""


def test_help_imports_nothing_heavy():
    done = run(sys.executable, "-X", "importtime", "-m", "stepkit", "--help")
    assert "train a recipe" in done.stdout
    assert not re.search(r"\| +(tensorflow|keras|numpy|rich|tyro)$", done.stderr, re.MULTILINE)
    done = run(sys.executable, "-X", "importtime", "-m", "stepkit", "train", "--help")
    assert "--steps-per-epoch" in done.stdout and "tensorflow" not in done.stderr


def test_a_recipe_and_arrays_do_not_start_tensorflow():
    program = """
import numpy as np, stepkit, tensorflow as tf
members = [getattr(stepkit, name) for name in stepkit.__all__]
stepkit.Recipe(stepkit.TrainStep, stepkit.Arrays({"x": np.ones(4), "y": list("abcd")}, 2))
tf.config.threading.set_intra_op_parallelism_threads(7)
"""
    run(sys.executable, "-c", program)


def test_the_help_of_a_recipe_has_its_comments():
    shown = " ".join(Command("train", SMALL, "--help").ends_with(0).replace("│", " ").split())
    assert re.search(r"--widths .*Units of each \[hidden\] layer", shown)
    assert re.search(r"--epochs INT Train until this many epochs.*default: 2", shown)


def test_flags_set_config_and_options_and_load_gets_them_back():
    shutil.copy(SMALL, "my small.py")
    flags = ["--widths", 2, 3, "--source=dataset", "--note", "a/b", "--learning_rate", "1e-3", "--threads", 1]
    Command("train", "my small.py", *flags, "--steps", 13, "--devices", "cpu:2").ends_with(0)
    recorded = facts("runs/my small")
    assert (recorded["devices"], recorded["threads"], checkpoints("runs/my small")) == ("cpu:2", 1, [6, 12, 13])

    Path("my small.py").write_text(SMALL.read_text() + "# Edited.\n")
    output = Command("train", "my small.py", *flags[:-2], "--steps", 14, "--devices", "cpu:2").ends_with(0)
    assert output.count("Warning") == 1 and "has changed since" in output and "1 thread" in output
    refusal = Command("train", "my small.py").ends_with(2)
    assert "widths was [2, 3] and is now [4]" in refusal and "Traceback" not in refusal

    Path("my small.py").unlink()
    step = stepkit.load("runs/my small")
    assert (step.config.widths, step.config.source.name, step.config.note) == ((2, 3), "dataset", Path("a/b"))
    assert (step.iteration.numpy(), step.model.weights[2].shape) == (14, (2, 3))


def test_a_recipe_imports_its_siblings_however_it_was_saved():
    Path("project").mkdir()
    Path("project/parts.py").write_text(LINE)
    Path("project/random.py").write_text("# Café\nfrom parts import recipe\n", encoding="utf-8-sig", newline="\r\n")
    output = Command("train", "project/random.py").ends_with(0)
    assert "[bold]x[/nothing] 1.5" in output and "\x1b" not in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train"], "Name the recipe first"),
        (["train", "gna"], "Did you mean 'gan'"),
        (["train", "recipes/gan.py"], "Did you mean 'gan'"),
        (["train", "lien.py"], "Did you mean 'line.py'"),
        (["train", "[/red]"], "no recipe '[/red]'"),
        (["train", "wide.py"], "Save it as UTF-8"),
        (["train", "empty.py"], "no value named 'recipe'"),
        (["train", "line.py", "--epocs", 3], "Did you mean '--epochs'"),
        (["train", SMALL, "--learning-rat=3"], "Did you mean '--learning-rate'"),
        (["train", "line.py", "--epochs", "three"], "--epochs"),
        (["train", "line.py", "--epochs", -1], "0 or more"),
        (["train", "line.py", "--devices", "gpu:0"], "no gpu:0"),
    ],
)
def test_wrong_use_exits_with_2_and_a_hint(arguments, message):
    Path("line.py").write_text(LINE)
    Path("empty.py").touch()
    Path("wide.py").write_text(LINE, encoding="utf-16")
    output = Command(*arguments).ends_with(2)
    assert message in output and "Traceback" not in output and not Path("runs").exists()


@pytest.mark.parametrize(
    ("before", "after", "line"),
    [
        ("import stepkit", "import stepkit; 1 / 0", 3),
        ("return {", "1 / 0; return {", 7),
        ("[1.0, 2.0]", "lambda: 1 / 0", 9),
    ],
)
def test_an_error_in_the_users_code_keeps_their_frames_alone(before, after, line):
    Path("line.py").write_text(LINE.replace(before, after))
    output = Command("train", "line.py").ends_with(1)
    assert "ZeroDivisionError" in output
    assert re.findall(r'File ".*?(\w+\.py)", line (\d+)', output) == [("line.py", str(line))]


def test_divergence_exits_with_1():
    output = Command("train", SMALL, "--learning-rate", "1e38").ends_with(1)
    assert "Error: Training diverged" in output and "Traceback" not in output


def test_a_terminal_gets_a_bar_and_no_noise_but_tensorflows_errors():
    slow = LINE.replace("[1.0, 2.0]", "stepkit.EachPass(slowly), hooks=[fail]").replace(
        "recipe =",
        """
def slowly(seed):
    for _ in range(8):
        __import__("time").sleep(0.06)
        yield 1.0

def fail(step, epoch):
    try:
        tf.raw_ops.RestoreV2(prefix="absent", tensor_names=["a"], shape_and_slices=[""], dtypes=[tf.float32])
    except tf.errors.OpError:
        pass

recipe =""",
    )
    Path("[red].py").write_text(slow)
    screen, terminal = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "100", "LANG": "C.UTF-8", "CUDA_VISIBLE_DEVICES": "-1"}
    command = [*STEPKIT, "train", "[red].py", "--epochs", "2"]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, stdin=terminal, env=environment) as process:
        os.close(terminal)
        raw = b""
        with suppress(OSError):  # How Linux ends a terminal's output.
            while chunk := os.read(screen, 4096):
                raw += chunk
        os.close(screen)
    shown = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", raw.decode())
    assert process.returncode == 0 and shown.startswith("devices"), shown
    assert re.search(r"epoch 2/2  ━.* \d/8  [\d.]+ steps/s  [\d.]+s left\s+\[bold\]x\[/nothing\] 1", shown)
    assert re.search(r"nothing\] 1  \(\d+% waiting on input\)", shown)
    assert "runs/[red]" in shown and "OP_REQUIRES failed" in shown
    assert raw.rfind(b"\x1b[?25h") > raw.rfind(b"\x1b[?25l")  # The cursor is shown again.


def test_eager_stops_at_a_breakpoint_in_train():
    Path("line.py").write_text(LINE.replace("return {", "breakpoint(); return {"))
    done = run(*STEPKIT, "train", "line.py", "--plan", "eager", input="p x.numpy() * 21\nc\n" * 2)
    assert re.findall(r"float32\((\d+)\.0\)", done.stdout) == ["21", "42"] and done.stderr == ""


def test_a_run_outlives_the_reader_of_its_output():
    Path("line.py").write_text(LINE)
    done = run("bash", "-c", 'set -o pipefail; "$@" | true', "bash", *STEPKIT, "train", "line.py")
    assert done.stderr == "" and facts("runs/line")["status"] == "finished"


CONFIGURED = """
from __future__ import annotations
from dataclasses import dataclass, field
import stepkit

@dataclass
class Schedule:
    size: int = 1
    rate: float = field(init=False)

    def __post_init__(self):
        self.rate = self.size / 4

@dataclass
class Config:
    schedule: Schedule = field(default_factory=Schedule)

class Idle(stepkit.TrainStep):
    def train(self, x):
        pass

recipe = stepkit.Recipe(lambda _: Idle(), [1.0], Config())
"""


def test_nested_and_derived_fields_follow_the_flags():
    Path("nested.py").write_text(CONFIGURED)
    Command("train", "nested.py", "--schedule.size", 2).ends_with(0)
    assert facts("runs/nested")["config"] == {"schedule": {"size": 2, "rate": 0.5}}
    Path("nested.py").write_text(CONFIGURED.replace("size: int", "size: Absent"))
    assert "'Absent' is not defined. Import that" in Command("train", "nested.py").ends_with(2)


def test_state_is_found_in_a_package_that_is_named_like_a_standard_one():
    Path("wave.py").write_text("class Holder:\n    pass\n")
    held = """
    def __init__(self):
        super().__init__()
        self.holder = __import__("wave").Holder()
        self.holder.kept = tf.Variable(1.0)

    def train("""
    Path("line.py").write_text(LINE.replace("\n    def train(", held))
    Command("train", "line.py").ends_with(0)
    assert '"path": "kept"' in Path("runs/line/checkpoints/000000002/manifest.json").read_text()


def test_a_syntax_error_shows_its_line_alone():
    Path("line.py").write_text("x = (\n")
    output = Command("train", "line.py").ends_with(1)
    assert output.count("File") == 1 and "x = (" in output


CLASHING = """
from dataclasses import dataclass
import numpy as np, stepkit
from steps import Line

@dataclass(frozen=True)
class Config:
    steps: float = 1.0
    plan: bool = False
    rounds: int = 1
    out: float = 0.0

class Echo(Line):
    def evaluate(self, x):
        return {"x": x}

    def predict(self, x):
        return x

def data(config):
    return [np.float32([config.steps + config.out]), np.float32([100])]

recipe = stepkit.Recipe(lambda _: Echo(), data, Config(), eval_data=data)
"""


def test_each_command_tells_a_field_from_its_own_flag(capsys):
    Path("clash.py").write_text(CLASHING)
    flags = "--plan --options.plan graph --rounds 1 --config.rounds 7 --seconds 0.01 --steps 2.5 --options.steps 3"
    output = Command("bench", "clash.py", *flags.split(), "--json").ends_with(0)
    report = json.loads(output[output.index("{") :])
    assert [(each["plan"], len(each["rounds"])) for each in report["results"]] == [("graph", 1)]
    output = Command("train", "clash.py", *report["flags"].split()).ends_with(0)
    assert "Note: --steps sets the recipe's config. stepkit's own --steps is --options.steps." in output
    recorded = facts("runs/clash")
    assert recorded["config"] == {"steps": 2.5, "plan": True, "rounds": 7, "out": 0}
    assert (recorded["options"]["steps"], recorded["options"]["plan"]) == (3, "graph")

    assert main(["eval", "runs/clash", "--steps", "0.5", "--options.steps", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"x": 0.5}
    assert main(["predict", "--out", "p.npz", "runs/clash/checkpoints/000000003", "--config.out", "4"]) == 0
    assert np.load("p.npz")["predictions"].tolist() == [6.5, 100] and "--config.out" in capsys.readouterr().err
