"""The ranking and its tables, the causes of failures, and the sharing of a machine."""

import io
import os
from pathlib import Path

import pytest
from rich.cells import cell_len
from rich.console import Console

from stepkit import Options
from stepkit.sweeps.causes import error_in
from stepkit.sweeps.folder import opened
from stepkit.sweeps.goal import Goal
from stepkit.sweeps.results.ranking import ranking
from stepkit.sweeps.results.report import SweepReport
from stepkit.sweeps.running import slots
from stepkit.sweeps.running.refusals import shared_refusal
from stepkit.sweeps.running.slots import Slots, gpus_in
from stepkit.sweeps.space.trial import Trial
from stepkit.sweeps.trial_run import TrialRun


def report(best, curves):
    """`curves` has each (note, seed)'s values by epoch. One that ends in None has diverged."""
    runs = []
    with opened(Path("sweep"), ["config.note", "options.seed"], fresh=False) as folder:
        for (note, seed), curve in curves.items():
            values = {"config.note": note, "options.seed": seed}
            runs.append(run := TrialRun(Trial((note,), values, values), folder))
            run.rows = [{"epoch": n, "iteration": n, "m": each} for n, each in enumerate(filter(None, curve), 1)]
            run.status, run.cause = ("finished", None) if curve[-1] else ("diverged", "It blew up.")
    found = ranking(runs, Goal(best), ["options.seed"], lambda run: f"stepkit train a.py {'--long ' * 30}{run.name}")
    return SweepReport(status="finished", **found)


CURVES = {
    ("lucky", 0): [9, 1, 5],
    ("lucky", 1): [9],
    ("steady", 0): [3],
    ("steady", 1): [float("nan"), 4],
    ("fragile", 0): [2],
    ("fragile", 1): [0.5, None],
}


def test_the_best_setting_has_the_best_mean_on_all_its_seeds():
    found = report("min:m", CURVES)
    assert [(each["rank"], each["value"], each["epoch"]) for each in found["trials"]] == [
        *[(1, 1, 2), (2, 2, 1), (3, 3, 1), (4, 4, 2), (5, 9, 1)],
        (None, 0.5, 1),
    ]
    assert [(each["values"]["note"], each["mean"], each["std"], each["count"]) for each in found["groups"]] == [
        ("steady", 3.5, pytest.approx(0.5**0.5), 2),
        ("lucky", 5, pytest.approx(32**0.5), 2),
        ("fragile", 2, None, 1),
    ]
    assert found["best"]["name"] == "note=steady,seed=0"
    assert report("max:m", CURVES)["best"]["values"] == {"note": "lucky", "seed": 0}


def test_numbers_are_aligned_as_show_aligns_them():
    found = report("min:m", {("a", 9): [0.5], ("a", 10): [12.25], ("bb", 9): [None], ("bb", 10): [None]})
    assert repr(found).splitlines()[:12] == [
        "  #  note  seed      m  epoch  status",
        "  1  a        9    0.5    1/1  finished",
        "  2  a       10  12.25    1/1  finished",
        "(3)  bb       9      -      -  diverged",
        "(4)  bb      10      -      -  diverged",
        "",
        "m over the seeds",
        "  #  note   mean    std  min    max  seeds",
        "  1  a     6.375  8.309  0.5  12.25    2/2",
        "(2)  bb        -      -    -      -    0/2",
        "",
        "note=bb,seed=9 and 1 more diverged: It blew up.",
    ]


@pytest.mark.parametrize("width", [12, 20, 33, 50, 200])
def test_no_number_is_cut_and_names_stay_text(width):
    found = report("min:m", {("[red]猫\x1b", 123456): [-1.234e-05], ("[red]猫\x1b", 654321): [123456789.0]})
    found.print_to(Console(file=(file := io.StringIO()), width=width, force_terminal=True, color_system=None))
    tables, _, ending = file.getvalue().partition("The best setting")
    assert {"-1.234e-05", "123,456,789", "123456", "654321", "61,728,394", "2/2", r"[red]猫\x1b"} <= set(tables.split())
    assert [line for line in tables.splitlines() if cell_len(line) > width] == []
    assert ending.splitlines()[-1] == found["command"]


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("epoch 1\nError: No room.\n", "No room."),
        ("Error: Old.\n\n==== 2030-01-01T00:00:00 stepkit train a\nepoch 1\n", None),
        ('Traceback (most recent call last):\n  File "a.py"\n    raise KeyError\nKeyError: 3\n', "KeyError: 3"),
        ('Traceback (most recent call last):\n  File "a.py"\nmine.Trouble: bad\nmore\n', "mine.Trouble: bad"),
        ('ValueError: in user code:\n\n    File "a.py", line 2\n\n    ValueError: no shape\n', "ValueError: no shape"),
        (
            "Traceback (most recent call last):\nerrors.InvalidArgumentError: Graph execution error:\n\nDetected at x"
            '\n  File "a.py"\n\nindex 5 is not in [0, 2)\n\t [[{{node x}}]] [Op:f]\n',
            "errors.InvalidArgumentError: Graph execution error: index 5 is not in [0, 2)",
        ),
    ],
)
def test_the_cause_in_a_trial_s_output(said, cause):
    Path("output.txt").write_text(said)
    assert error_in(Path("output.txt")) == cause


@pytest.mark.parametrize(
    ("visible", "gpus"), [("2, 5", ["2", "5"]), ("GPU-ab,MIG-c", ["GPU-ab", "MIG-c"]), ("", []), ("1,-1,0", ["1"])]
)
def test_the_gpus_are_those_that_the_variable_names(visible, gpus):
    assert gpus_in({"CUDA_VISIBLE_DEVICES": visible}, has_a_driver=True) == gpus


def test_without_the_variable_a_child_counts_them():
    Path("tensorflow.py").write_text(
        "import types; print('hello'); config = types.SimpleNamespace(list_physical_devices=lambda kind: 'abc')"
    )
    environment = {"PYTHONPATH": str(Path.cwd()), "PATH": os.environ["PATH"]}
    assert gpus_in(environment, has_a_driver=True) == ["0", "1", "2"]
    assert gpus_in(environment, has_a_driver=False) == []


def test_what_each_slot_gets(monkeypatch):
    monkeypatch.setattr(slots, "core_count", lambda: 13)
    shared = Slots(3, ["4", "7"], {"CUDA_VISIBLE_DEVICES": "4,7", "TF_CONFIG": "{}", "OMP_NUM_THREADS": "9"})
    assert [shared.environment_of(slot, Options())["CUDA_VISIBLE_DEVICES"] for slot in range(3)] == ["4", "7", "4"]
    assert shared.environment_of(1, Options(devices="cpu:2"))["CUDA_VISIBLE_DEVICES"] == "-1"
    assert shared.environment_of(1, Options(devices="gpu:0,1")) == {
        "CUDA_VISIBLE_DEVICES": "4,7",
        "TF_NUM_INTRAOP_THREADS": "4",
        "OMP_NUM_THREADS": "9",
        "STEPKIT_SRUN": "apart",
    }
    assert Slots(1, [], {}).environment_of(0, Options()) == {"STEPKIT_SRUN": "apart"}


@pytest.mark.parametrize(
    ("ends", "refusal"),
    [
        ({"a0": "bad", "b1": "bad", "c1": "bad"}, "bad"),
        ({"a0": "bad", "b1": "bad"}, None),
        ({"a0": "bad", "a1": "bad", "a2": "bad"}, None),
        ({"a0": "bad", "b1": "bad", "c1": "worse"}, None),
        ({"a0": "crash", "b1": "crash", "c1": "crash"}, None),
        ({"a0": "bad", "b1": "bad", "c1": "bad", "d0": "trains"}, None),
    ],
)
def test_an_error_is_the_sweep_s_only_if_no_swept_value_is_to_blame(ends, refusal):
    runs = []
    with opened(Path("sweep"), ["config.note", "options.seed"], fresh=False) as folder:
        for (note, seed), end in ends.items():
            values = {"config.note": note, "options.seed": seed}
            runs.append(run := TrialRun(Trial((note,), values, values), folder))
            if end == "trains":
                run.status, run.rows = "running", [{"epoch": 1, "iteration": 1}]
            else:
                run.status, run.cause, run.had_bad_input = "failed", end, end != "crash"
    assert shared_refusal(runs, are_all=False) == refusal
