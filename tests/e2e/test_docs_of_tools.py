"""The examples on the pages about the tools do what those pages say."""

import functools
import json
import re
from pathlib import Path

import pytest
from processes import ROOT
from steps import Line, facts, fit, floats

import stepkit

# The first examples of quality.md and clusters.md are in test_docs.py.
EXAMPLES = {"after-training": 1, "bench": 1, "clusters": 1, "mistakes": 1, "quality": 1}
EXAMPLES |= dict.fromkeys(["check", "divergence", "format", "notebooks", "speed", "storage", "versions"], 0)


def text_of(page):
    return (ROOT / "docs" / f"{page}.md").read_text()


def blocks_in(page, language):
    return re.findall(f"```{language}\n(.*?)```", text_of(page), re.DOTALL)


def run_example(page):
    """From a file, as a reader would, so that its source can be read."""
    (code,) = blocks_in(page, "python")
    (file := Path("example.py").absolute()).write_text(code)
    exec(compile(code, file, "exec"), names := {"__name__": "__main__"})
    return names


def test_no_example_escapes_these_tests():
    assert {page: len(blocks_in(page, "python")) for page in EXAMPLES} == EXAMPLES


def test_the_forgetful_step_gets_the_warning_that_is_shown(capsys):
    run_example("mistakes")
    (warning,) = blocks_in("mistakes", "text")
    assert " ".join(warning.split()) in " ".join("".join(capsys.readouterr()).split())


def test_the_line_is_evaluated_and_predicts_in_order():
    names = run_example("after-training")
    assert names["metrics"] == pytest.approx({"loss": 0}, abs=1e-3)
    assert names["y"] == pytest.approx(3 * names["x"], abs=0.05)


def test_the_compiled_model_is_timed_against_fit(monkeypatch, capsys):
    monkeypatch.setattr(stepkit, "bench", functools.partial(stepkit.bench, rounds=1, seconds=0.1))
    report = run_example("bench")["report"]
    (own,), (of_fit,) = report.results, report.model_fit
    assert of_fit["flops_per_step"] == own["flops_per_step"] > 0 and not of_fit.get("time_shares")
    assert f"graph runs {of_fit['gain']:.2f} times as fast as Model.fit" in capsys.readouterr().out


def test_the_page_on_the_format_has_each_key_and_the_number_that_a_run_stores():
    fit(Line, [floats(1)], run_dir="run")
    manifest = json.loads(Path("run/checkpoints/000000001/manifest.json").read_text())
    for heading, stored in (("`run.json`", facts("run")), ("A checkpoint", manifest)):
        section = text_of("format").partition(f"\n## {heading}\n")[2].partition("\n#")[0]
        assert [key for key in stored if f"`{key}`" not in section] == []
        assert f"| `format` | {stored['format']} |" in section
