"""What a notebook is sent, however odd or large the run is."""

import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import stepkit
from stepkit.report.displays import notebook
from stepkit.report.displays.display import Activity
from stepkit.report.grids import grids_of
from stepkit.report.html.chart import chart
from stepkit.report.html.markup import BLUE, RED


def strokes(values, colour):
    """The points of the first path in that colour."""
    svg = ElementTree.fromstring(chart({"loss": list(enumerate(values, 1))}))
    moves = next((each.get("d") for each in svg if each.get("stroke") == colour), "")
    return [(float(x), float(y)) for x, y in re.findall(r"[ML](\S+) ([^hvML]+)", moves)]


@pytest.mark.parametrize(
    ("values", "heights", "marks"),
    [
        ([2.0], [64], 0),
        ([0.0, 0.0], [64, 64], 0),
        ([1.0, math.nan, 3.0, -math.inf, 2.0], [120, 8, 64], 2),
        ([math.inf], [], 1),
        ([-1.7e308, 0.0, 1.7e308], [120, 64, 8], 0),
        ([1e4, 1.0, 1e-4], [8, 64, 120], 0),
    ],
)
def test_each_value_has_its_place(values, heights, marks):
    assert [y for _, y in strokes(values, BLUE)] == heights and len(strokes(values, RED)) == marks


def test_a_long_line_is_thinned_but_keeps_a_spike_and_a_nan():
    values = np.random.default_rng(0).normal(size=50_000)
    values[[123, 30_001]] = 99, math.nan
    points = strokes(values, BLUE)
    assert len(points) < 400 and min(y for _, y in points) == 8 and len(strokes(values, RED)) == 1


def test_names_stay_text():
    name = '<script>"&\x1b'
    html = stepkit.Run(object(), None, "paused", [{"epoch": 1, "iteration": 5, name: 1.0}])._repr_html_()
    page = ElementTree.fromstring(html)
    assert '<script>"&\\x1b' in "".join(page.itertext()) and "<script" not in html and "paused" in html


def test_the_rate_and_the_size_of_updates_are_bounded(monkeypatch):
    sent, now = [], 0.0
    monkeypatch.setattr(notebook.Output, "show", lambda self, html, plain: sent.append(html))
    monkeypatch.setattr(notebook.time, "monotonic", lambda: now)
    display, values = notebook.NotebookDisplay(), {f"metric {each}": 1.0 for each in range(200)}
    (grid,) = grids_of({"noise": np.random.default_rng(0).random((4, 300, 300, 3))}).values()
    display.pictures({str(each): grid.png for each in range(20)})
    for step in range(1, 1001):
        now += 0.01
        if display.wants_activity():
            display.activity(Activity("training", step, None, values=values))
        display.plot(values, step)
        display.result(f"epoch {step}", values, "")
        display.warning(f"<b>number {step}")
    display.close()
    assert len(sent) < 30 and max(map(len, sent)) < 700_000 and sum(map(len, sent)) < 5_000_000
    assert all(each in sent[-1] for each in ("epoch 1000", "&lt;b&gt;number 1<", "980 more", "and 12 more"))
