"""The page of `show --html`, in Chromium."""

import io
import json
import math
import os
import shutil
from pathlib import Path

import pytest
from made_runs import MARKUP, make_grid, make_run, shade
from PIL import Image

from stepkit.cli.main import main

pytestmark = pytest.mark.extras

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update "
    "--disable-sync --disable-dev-shm-usage --window-size=1400,1000"
)


class Page:
    def __init__(self, driver, file):
        self.driver, self.address = driver, Path(file).absolute().as_uri()
        driver.get("about:blank")
        driver.get_log("performance")
        driver.get(self.address)

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def each(self, selector, expression="node.textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map((node) => {expression})"
        return self.driver.execute_script(script, selector)

    def seen(self, selector, label=None):
        """The element, scrolled into view. With a label, the one whose text starts so."""
        index = next(at for at, words in enumerate(self.each(selector)) if words.startswith(label or ""))
        found = self.driver.find_elements("css selector", selector)[index]
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", found)
        return found

    def column(self, title):
        return self.each(f"tbody td:nth-child({self.each('th button').index(title) + 1})")

    def lines(self):
        return self.each(".chart:first-child .lines > g", "node.style.getPropertyValue('--colour')")

    def shade_of(self, run):
        """As it is on the screen."""
        self.driver.execute_script("return arguments[0].decode()", image := self.seen(f"[data-run='{run}'] img"))
        picture = Image.open(io.BytesIO(image.screenshot_as_png)).convert("L")
        return picture.getpixel((picture.width // 2, picture.height // 2))

    def requests(self):
        events = (json.loads(each["message"])["message"] for each in self.driver.get_log("performance"))
        urls = {each["params"]["request"]["url"] for each in events if each["method"] == "Network.requestWillBeSent"}
        return {url for url in urls if not url.startswith("data:")}


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    for flag in [*FLAGS.split(), *["--no-sandbox"] * (os.geteuid() == 0)]:  # As root it does not start otherwise.
        options.add_argument(flag)
    options.add_argument(f"--user-data-dir={tmp_path_factory.mktemp('chromium')}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")  # Chromium looks up hosts of its own.
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def opened(browser):
    """Whatever a test does, the console stays empty and nothing but the file is asked for."""
    pages = []

    def open_page(file):
        pages.append(Page(browser, file))
        return pages[-1]

    yield open_page
    assert browser.get_log("browser") == [] and pages[-1].requests() == {pages[-1].address}


@pytest.fixture(scope="module")
def fifty_runs(tmp_path_factory):
    def samples(index):
        return {"fake": {epoch: shade(epoch + index) for epoch in range(100 if index == 1 else 20, 201, 20)}}

    make_grid(folder := tmp_path_factory.mktemp("runs"), 50, epochs=200, samples=samples)
    assert main(["show", f"{folder}/*", "--html", str(folder / "report.html")]) == 0
    return folder / "report.html"


@pytest.fixture
def page(opened, fifty_runs):
    return opened(fifty_runs)


def test_it_opens_with_every_run_and_the_best_first(page):
    assert page.each(".chart h3") == ["val_loss", "loss", "tokens"]
    assert len(page.lines()) == 40 and len(set(page.lines())) == 5  # Ten runs have no val_loss, and lr has five values.
    assert len(page.each(".chart:first-child .gaps")) == 5
    assert len(page.column("run")) == len(page.each("#legend li")) == len(page.each("#gallery img")) == 50
    assert page.column("run")[0] == "trial-0" and page.each("#differing dt") == ["lr", "seed"]
    assert "clothes" in page.each("#shared dd")


def test_a_heading_sorts_both_ways_with_missing_values_last(page):
    for is_descending in (False, True):
        page.seen("th button", "val_loss").click()
        cells = page.column("val_loss")
        values = list(map(float, cells[:35]))
        assert values == sorted(values, reverse=is_descending) and set(cells[35:]) == {"-", "nan"}
        assert page.each("#legend .name") == page.column("run")
    page.seen("th button", "run").click()
    assert page.column("run") == [f"trial-{index}" for index in range(50)]
    page.seen("th button", "lr").click()
    assert page.column("lr")[::10] == ["1e-05", "0.0003", "0.001", "0.01", "0.125"]


def test_the_slider_changes_the_pictures(page):
    from selenium.webdriver import Keys
    from selenium.webdriver.support.wait import WebDriverWait

    assert (page.find("#moment").text, page.shade_of(0), page.shade_of(2)) == ("step 20,000", 200, 202)
    page.find("#time").send_keys(Keys.HOME)
    assert (page.find("#moment").text, page.shade_of(0), page.shade_of(2)) == ("step 2,000", 20, 22)
    assert not page.find("[data-run='1'] img").is_displayed()
    assert "none before epoch 100" in page.find("figure[data-run='1']").text
    page.find("#time").send_keys(Keys.RIGHT * 4)
    page.find("#axis").send_keys("e")
    assert (page.find("#moment").text, page.shade_of(0), page.shade_of(1)) == ("epoch 100", 100, 101)
    page.find("#top").click()
    assert (page.find("#moment").text, page.shade_of(0)) == ("epoch 100", 100)
    page.seen("#play").click()
    WebDriverWait(page.driver, 60).until(lambda _: page.find("#play").text == "Play")
    assert page.shade_of(0) == 200


def test_runs_are_filtered_and_toggled_all_over_the_page(page):
    def shown():
        names = page.column("run")
        assert len(page.each("#gallery img")) == len(names)
        return sorted(int(name.removeprefix("trial-")) for name in names)

    page.find("#filter").send_keys("lr=1e-2 -diverged")
    assert shown() == [8, 18, 28, 38, 48] and len(page.lines()) == 5
    page.find("#legend [data-run='18'] input").click()
    assert shown() == [8, 28, 38, 48] and len(page.lines()) == 4 and page.find("#count").text == "4 of 50 shown"
    page.find("#none").click()
    assert shown() == page.lines() == []
    page.find("#all").click()
    page.seen("#differing dd:last-child button", "1").click()
    assert shown() == [5, 6, 7, 8, 9]
    page.seen("#colours button", "0.001").click()
    assert shown() == [7]
    page.find("#all").click()
    best = page.column("run")[:5]
    page.find("#top").click()
    assert page.column("run") == best
    page.find("#all").click()
    page.find("#colour").send_keys("run")
    assert len(set(page.lines())) == 40


def test_the_pointer_names_a_line_and_picks_its_run_out(page):
    from selenium.webdriver import ActionChains

    # The best run's line is drawn last, and is the lowest.
    where = "node.getPointAtLength(node.getTotalLength()).matrixTransform(node.getScreenCTM())"
    (x,), (y,) = (page.each(".chart:first-child .lines > g:last-child .line", f"{where}.{axis}") for axis in "xy")
    moving = ActionChains(page.driver, duration=0)
    moving.w3c_actions.pointer_action.move_to_location(math.ceil(x) + 1, math.ceil(y))
    moving.perform()
    lines = ["trial-0", "val_loss 0.643571", "epoch 200, step 20,000", "lr=1e-05, seed=0"]
    assert [each.strip() for each in page.find("#tooltip").text.splitlines()] == lines
    assert page.each(".lit", "node.dataset.run") == ["0"] * 3 and len(page.each(".spotlight > g")) == 3
    ActionChains(page.driver, duration=0).move_to_element(page.find("#legend li:nth-child(2)")).perform()
    assert page.each("tr.lit td:first-child") == page.column("run")[1:2] and not page.find("#tooltip").is_displayed()


def test_a_diverged_run_does_not_flatten_the_others(opened):
    make_run("runs/a", {"loss": [1 + epoch / 100 for epoch in range(100)]})
    make_run("runs/b", {"loss": [1.5, 1e12, 1e30, math.nan]}, status="diverged")
    assert main(["show", "runs/*", "--html", "report.html"]) == 0
    page = opened("report.html")
    height = "node.getBBox().height"
    assert page.each(".lines > g:last-child .line", height)[0] > 150
    page.seen(".chart button", "outliers").click()
    assert page.each(".lines > g:last-child .line", height)[0] < 10 and "1e+28" in page.each(".chart text")


def test_names_and_values_stay_text(opened):
    names = [f"{index}{words.replace('/', '|')}" for index, words in enumerate(MARKUP)]
    for name, words in zip(names, MARKUP, strict=True):
        config, samples = {"note": words, f"key {words}": 1}, {words: {1: shade(9)}}
        make_run(Path("<i>runs", name), {words: [1.0, 2.0]}, config=config, samples=samples)
    assert main(["show", "<i>runs/*", "--html", "report.html"]) == 0
    page = opened("report.html")
    assert page.driver.title == page.find("h1").text == "<i>runs"
    assert page.each(".chart h3") == page.column("note") == page.each("#reel option")[1:] == MARKUP
    assert page.column("run") == page.each("#legend .name") == names
    assert page.each("#differing dt") == ["note", *(f"key {words}" for words in MARKUP)]
    assert len(page.each("script")) == 2 and page.each("img:not(#gallery img), i") == []


@pytest.mark.parametrize(
    "metrics",
    [
        {},
        {"one": [2.0]},
        {"flat": [0.0, 0.0], "none": [math.nan] * 2, "vast": [-1e308, 1e308], "tiny": [5e-324, 1e-323]},
        {"close": [1e-300, 1e300, None], "late": [None, None, 3.0]},
    ],
)
def test_odd_values_draw_without_an_error(metrics, opened):
    make_run("run", metrics)
    assert main(["show", "run", "--html", "report.html"]) == 0
    page = opened("report.html")
    assert page.each(".chart h3") == list(metrics) and len(page.each(".lines > g:has(path)")) == len(metrics)
    assert page.column("run") == ["run"] and not page.find("#samples").is_displayed()
