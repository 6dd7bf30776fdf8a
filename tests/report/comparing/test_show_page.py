"""The file that `show --html` writes. e2e/test_page_in_a_browser.py opens it."""

import base64
import io
import json
import math
import re
from pathlib import Path

import numpy as np
from made_runs import FORMATS, MARKUP, make_grid, make_run, shade
from PIL import Image

from stepkit.cli.main import main
from stepkit.report.comparing import samples


def data_of(*arguments):
    assert main(["show", *map(str, arguments), "--html", "report.html"]) == 0
    return json.loads(re.search(r'type="application/json">(.*?)</script>', Path("report.html").read_text())[1])


def decoded(source):
    return Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2])))


def test_fifty_long_runs_make_a_small_page_with_no_address_in_it(capsys):
    make_grid("runs", 50, epochs=300)
    data = data_of("runs/*")
    assert [chart["name"] for chart in data["charts"]] == ["val_loss", "loss", "tokens"] and len(data["axes"]) == 1
    assert len(data["charts"][0]["lines"][0]["values"]) == 300 and data["charts"][0]["lines"][6] is None
    assert Path("report.html").stat().st_size < 500_000 and "://" not in Path("report.html").read_text()
    assert re.fullmatch(r"Wrote report.html \(50 runs, [\d.]+ kB\)\n", capsys.readouterr().out)


def test_a_long_curve_is_thinned_but_keeps_its_spikes_and_gaps():
    values = [1.0] * 20_000
    values[777], values[12_345], values[15_001] = 50.0, -3.0, math.nan
    make_run("run", {"loss": values})
    data = data_of("run")
    points = dict(zip(data["axes"][0]["epoch"], data["charts"][0]["lines"][0]["values"], strict=True))
    assert len(points) < 700 and [points[each] for each in (1, 778, 12_346, 15_002, 20_000)] == [1, 50, -3, None, 1]


def test_few_pictures_are_kept_as_they_are_and_equal_ones_once():
    make_run(
        "run", {"loss": [1.0] * 3}, samples={"a/b": {1: shade(1), 3: shade(3), 4: shade(4)}, "real": {1: shade(1)}}
    )
    Path("run/samples/a%2Fb-000000200.png").write_bytes(b"damaged")
    data = data_of("run")
    made, real = data["reels"]
    assert made["name"] == "a/b" and not made["isThinned"] and len(data["pictures"]) == 3
    assert [(frame["step"], frame["epoch"]) for frame in made["frames"][0]] == [(100, 1), (300, 3), (400, 4)]
    source = data["pictures"][real["frames"][0][0]["picture"]]
    assert base64.b64decode(source.partition(",")[2]) == Path("run/samples/real-000000100.png").read_bytes()


def test_many_pictures_share_the_budget_at_the_same_steps(monkeypatch):
    monkeypatch.setattr(samples, "_BUDGET_BYTES", 60_000)
    noise = np.random.default_rng(0)
    for name, shape in [("grey", (64, 64)), ("clear", (64, 64, 4)), ("wide", (10, 2000, 3))]:
        grids = {epoch: noise.integers(256, size=shape, dtype=np.uint8) for epoch in range(1, 22)}
        make_run(f"runs/{name}", {"loss": [1.0] * 21}, samples={"fake": grids})
    data = data_of("runs/*")
    (reel,) = data["reels"]
    assert reel["isThinned"] and sum(map(len, data["pictures"])) < 60_000 * 4 / 3 + 30 * len(data["pictures"])
    assert [[frame["epoch"] for frame in frames] for frames in reel["frames"]] == [[1, 5, 9, 13, 17, 21]] * 3
    assert [decoded(data["pictures"][frames[0]["picture"]]).mode for frames in reel["frames"]] == ["RGBA", "RGB", "RGB"]


def test_no_text_becomes_markup():
    make_run("<b>&/one", dict.fromkeys(MARKUP, (1.0,)), config={"note": "\ud800\0"}, captions={MARKUP[0]: MARKUP[1]})
    make_run("<b>&/two", {})
    data, page = data_of("<b>&/*"), Path("report.html").read_text()
    assert [chart["name"] for chart in data["charts"]] == MARKUP and "<title>&lt;b&gt;&amp;</title>" in page
    assert page.count("<script") == page.count("</script") == 2 and "<img" not in page and "<!--" not in page
    assert next(each for each in data["columns"] if each["title"] == "note")["cells"] == [r"\ud800\x00", "-"]


def test_runs_of_every_format_have_their_curves_and_samples():
    data = data_of(FORMATS / "*")
    assert len(data["names"]) >= 4 and all(data["charts"][0]["lines"])
    assert {tuple(frame["step"] for frame in frames) for frames in data["reels"][0]["frames"]} == {(5, 7)}


def test_only_an_earlier_page_is_replaced(capsys):
    make_grid("runs", 2)
    Path("mine.html").write_text("<p>Mine</p>")
    for target in ("mine.html", "runs/trial-0", "runs/trial-0/run.json", ""):
        assert main(["show", "runs/*", "--html", target]) == 2 and "is not a page" in capsys.readouterr().err
    assert main(["show", "runs/*", "--html", "mine.html/a.html"]) == 1 and "Could not write" in capsys.readouterr().err
    assert Path("mine.html").read_text() == "<p>Mine</p>"

    assert main(["show", "runs/trial-0", "--html", "new/page.html"]) == 0
    Path("link.html").symlink_to("new/page.html")
    assert main(["show", "runs/*", "--html", "link.html"]) == 0
    assert Path("link.html").is_symlink() and "trial-1" in Path("new/page.html").read_text()
    assert [each.name for each in Path("new").iterdir()] == ["page.html"]


def test_the_command_that_a_refusal_suggests_works(capsys):
    make_grid("runs", 2)
    assert main(["show", "runs/*", "--html", "runs"]) == 2
    assert main(capsys.readouterr().err.partition("as in: stepkit ")[2].split()) == 0
