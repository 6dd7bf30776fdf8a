"""What `show` prints of several runs, and in which order."""

import json
import math
import re
from collections import Counter
from pathlib import Path

import pytest
from made_runs import FORMATS, MARKUP, make_grid, make_run
from rich.cells import cell_len
from steps import Line, fit, floats

from stepkit.cli.main import main
from stepkit.report.comparing.comparison import compare
from stepkit.report.comparing.finding import find_runs
from stepkit.report.comparing.terminal import one_run, several_runs

NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?")
LONG_NAME = "resnet_with_a_long_stem,lr=0.000125,decay=1.5e-05,tokens=123456789,学習率=0.25,warmup=40000,seed={}"


@pytest.fixture
def rows(capsys):
    """The table in a pipe, as a dict of cells for each run."""

    def shown(*arguments):
        capsys.readouterr()
        assert main(["show", *map(str, arguments)]) == 0
        titles, *lines = (re.split(" {2,}", each) for each in capsys.readouterr().out.split("\n\n")[0].splitlines())
        return {line[0]: dict(zip(titles, line, strict=False)) for line in lines}

    return shown


def lines_of(blocks):
    return [line for block in blocks for line in block.plain.splitlines()]


def numbers_in(lines):
    return Counter(number for line in lines for number in NUMBER.findall(line))


@pytest.mark.parametrize("count", [2, 10, 200])
def test_a_pipe_gets_one_line_for_each_run(count, rows, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    make_grid("runs", count, name=LONG_NAME)
    table = rows("runs/*")
    assert list(table) == [f"runs/{LONG_NAME.format(index)}" for index in range(count)]
    second = table[f"runs/{LONG_NAME.format(1)}"]
    expected = {"min val_loss": "7.286", "in epoch": "4", "step": "400", "lr": "0.0003", "tokens": "-6,701,935"}
    assert second.items() >= expected.items() and "data" not in second


@pytest.mark.parametrize("name", ["trial-{}", LONG_NAME], ids=["short", "long"])
@pytest.mark.parametrize(
    ("count", "widths"),
    [(2, range(1, 220)), (10, range(1, 220, 3)), pytest.param(200, [20, 80, 200], marks=pytest.mark.slow)],
)
def test_no_width_cuts_or_splits_a_number(count, widths, name):
    make_grid("runs", count, name=name)
    comparison = compare(find_runs([Path("runs")]).runs, "val_loss")
    whole = numbers_in(lines_of(several_runs(comparison, 10_000)))
    longest, row_numbers = max(map(len, whole)), {str(each + 1) for each in range(count)}
    for width in widths:
        lines = lines_of(several_runs(comparison, width))
        assert not whole - numbers_in(lines), width
        assert numbers_in(lines).keys() <= whole.keys() | row_numbers, width
        assert max(map(cell_len, lines)) <= max(width, longest), width


def test_nor_in_the_view_of_one_run():
    config = {"lr": 0.000125, "widths": list(range(10_000, 10_030)), "path": "/data/" * 20 + "2024.125"}
    make_run("run", {"a_long_name_" * 5: [1.25e-7, -123456789.0], "loss": [1e308, -1e308]}, config=config)
    (run,) = find_runs([Path("run")]).runs
    whole = numbers_in(lines_of(one_run(run, 10_000)))
    assert whole.keys() >= {"1.25e-07", "-123,456,789", "0.000125", "10029", "-1e+308"}
    for width in range(12, 130):
        lines = lines_of(one_run(run, width))
        assert not whole - numbers_in(lines) and max(map(cell_len, lines)) <= width


def test_columns_that_do_not_fit_continue_below_the_same_names():
    make_grid("runs/sweep", 2)
    first, second, summary = several_runs(compare(find_runs([Path("runs")]).runs), 70)
    assert first.plain.splitlines() == [
        "run      status    min val_loss  in epoch  epoch  step      lr    loss",
        "trial-0  finished        0.6786         4      4   400   1e-05  0.1786",
        "trial-1  finished         7.286         4      4   400  0.0003   6.786",
    ]
    assert second.plain.splitlines() == [
        "run      val_loss      tokens  val_loss by epoch",
        "trial-0    0.6786    -176,367  █▃▂▁",
        "trial-1     7.286  -6,701,935  █▃▂▁",
    ]
    assert summary.plain == "2 runs: 2 finished. All are in runs/sweep/."
    (table, _) = several_runs(compare(find_runs([Path("runs")]).runs), 95)
    assert "tokens" in table.plain and "by epoch" not in table.plain


def test_odd_runs_have_rows_that_say_so(rows):
    make_grid("runs", 10)
    table, titles = rows("runs/*"), ("status", "epoch", "min val_loss", "val_loss")
    assert [[table[f"runs/trial-{index}"][title] for title in titles] for index in (3, 6, 9)] == [
        ["diverged", "4", "2.595", "nan"],
        ["finished", "4", "-", "-"],
        ["killed", "0", "-", "-"],
    ]


@pytest.mark.parametrize(
    ("flags", "order"),
    [
        ("", "a b c d e"),
        ("--reverse", "e d c b a"),
        ("--sort min:loss", "e c d a b"),
        ("--sort max:loss", "e d c a b"),
        ("--sort min:loss --reverse", "d c e a b"),
        ("--sort loss", "d c e a b"),
        ("--sort loss --reverse", "e c d a b"),
        ("--sort score", "c d e a b"),
        ("--sort score --reverse", "e d c a b"),
        ("--sort min:score", "d c e a b"),
        ("--sort lr", "d e c a b"),
        ("--sort epoch --reverse", "c d e a b"),
        ("--sort seed", "a b c d e"),
    ],
)
def test_the_order_and_that_runs_with_no_value_come_last(flags, order, rows, capsys):
    make_run("a", {"loss": [math.nan]}, config={"lr": "auto"})
    make_run("b", {"other": [1.0]})
    make_run("c", {"loss": [2.0, 3.0], "score": [9.0, 1.0]}, config={"lr": 10}, best="max:score")
    make_run("d", {"loss": [10.0, 2.5], "score": [0.0, 5.0]}, config={"lr": 1e-5}, best="max: score")
    make_run("e", {"loss": [-1.0, 20.0], "score": [2.0, 3.0]}, config={"lr": 2})
    assert " ".join(rows(*"abcde", *flags.split())) == order
    assert main(["show", *"abcde", *flags.split(), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert [run["run"] for run in printed["runs"]] == order.split()
    assert printed["differences"]["lr"][order.split().index("c")] == 10


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["min", "max"])
def test_the_ranking_has_the_value_and_the_epoch_that_best_keeps(direction, rows, capsys):
    live = []
    for name, values in {"a": [5, 2, 6, 2], "b": [3, 9, math.nan, 1]}.items():

        def hook(step, epoch, values=values):
            if Path("b").exists():
                live.append(rows("a", "b")["b"]["status"])
            return {"score": values[epoch.number - 1]}

        fit(Line, [floats(1)], epochs=4, run_dir=name, hooks=[hook], best=f"{direction}:score", plan="eager")
    table = rows("a", "b", "--sort", "score")
    assert list(table) == ["b", "a"] and live == ["running"] * 4
    for name, row in table.items():
        assert main(["show", name, "--json"]) == 0
        best = json.loads(capsys.readouterr().out)["runs"][0]["best"]
        assert (float(row[f"{direction} score"]), int(row["in epoch"])) == (best["value"], best["epoch"])


def test_a_wrong_sort_names_the_right_one(capsys):
    make_run("a", {"val_loss": [1.0]}, best="min:val_loss")
    make_run("b", {"val_loss": [2.0]}, best="max:val_loss")
    for sort, message in [
        ("val_los", "Did you mean 'val_loss'"),
        ("min:val_los", "which no run has logged. Did you mean 'val_loss'"),
        ("lowest:val_loss", "Give NAME, min:METRIC or max:METRIC"),
        ("min:", "The metrics are: val_loss"),
        ("val_loss", "Give --sort one of those two"),
    ]:
        assert main(["show", "a", "b", "--sort", sort]) == 2 and message in capsys.readouterr().err


def test_a_setting_may_have_the_name_of_a_metric(rows):
    make_run("a", {"lr": [2.0]}, config={"lr": 0.1, "step": 5})
    make_run("b", {"lr": [1.0]}, config={"lr": 0.2, "step": 6})
    table = rows("a", "b", "--sort", "lr")
    assert list(table) == ["b", "a"] and list(rows("b", "a", "--sort", "config.lr")) == ["a", "b"]
    assert [table["a"][title] for title in ("lr", "config.lr", "step", "config.step")] == ["2", "0.1", "100", "5"]


def test_figures_of_different_extractors_get_a_remark(capsys):
    for name, caption in [("a", "in random features"), ("b", "in random features"), ("c", "in inception features")]:
        make_run(name, {"val_fid": [1.0]}, captions={"fid": caption})
    assert main(["show", "a", "b"]) == 0 and "val_fid is measured in random features." in capsys.readouterr().out
    assert main(["show", "a", "c"]) == 0
    shown = capsys.readouterr().out
    assert "in inception features" in shown and "cannot be compared" in shown


def test_names_and_values_stay_text(rows):
    for index, words in enumerate(MARKUP):
        make_run(f"runs/[red]{index}\x1b[2J", {words: [1.0]}, config={"note": words + "\n"})
    table = rows("runs/*")
    for index, words in enumerate(MARKUP):
        row = table[rf"runs/[red]{index}\x1b[2J"]
        assert row["note"] == words + r"\n" and row[words] == "1"


def test_runs_of_every_format_side_by_side(rows):
    stored = sorted(FORMATS.glob("*/run"))
    table = rows(FORMATS / "*", "--sort", "loss")
    assert len(stored) >= 4 and table.keys() == set(map(str, stored))
    assert table[str(stored[0])]["min loss"] == "1.73" and "peer_timeout" not in table[str(stored[0])]
