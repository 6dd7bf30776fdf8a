"""The page of `show --html`: one file that asks no address for anything.

All that comes from the runs is in one block of JSON, and the script puts it into the page as text.
"""

import base64
import hashlib
import json
import os
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from stepkit.base.errors import StepkitError, printable
from stepkit.report.comparing.columns import MISSING, Column, short_names, tally
from stepkit.report.comparing.comparison import Comparison
from stepkit.report.comparing.curves import curves_of
from stepkit.report.comparing.samples import samples_of
from stepkit.report.html import markup
from stepkit.store.files import replace_file, writing_to
from stepkit.store.places.place import Place, is_taken

# They become one script, in this order.
_SCRIPTS = ("dom", "state", "scales", "chart", "sidebar", "tables", "samples", "main")
_MARK = b'<meta name="generator" content="stepkit show">'
_HEAD_BYTES = 1000


def page_of(comparison: Comparison, places: Mapping[str, Place]) -> str:
    folder, names = short_names(comparison.runs)
    script, style = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS), _asset("page.css")
    data = json.dumps(_printable(_data(comparison, names, places)), separators=(",", ":"), allow_nan=False)
    return Template(_asset("page.html")).substitute(
        title=markup.escaped(folder + names[0] if len(names) == 1 else folder.rstrip("/") or "Runs"),
        summary=markup.escaped(" ".join([f"{tally(comparison.runs)}.", *comparison.captions()])),
        data=data.replace("<", r"\u003c"),  # So no text can end the block.
        script=script,
        script_digest=_digest(script),
        style=style,
        style_digest=_digest(style),
    )


def require_replaceable(target: Place) -> None:
    """Only an earlier page is replaced, so a slip such as `--html runs/*` destroys nothing."""
    with writing_to(target):
        if not isinstance(target, Path):
            target.require_bucket()
        if is_taken(target) and not (target.is_file() and _is_empty_or_a_page(target)):
            raise StepkitError(
                f"{target} exists, and is not a page that stepkit show wrote. Move it away, or give --html "
                "another file, as in: stepkit show runs/* --html report.html"
            )


def write_page(target: Place, page: str) -> None:
    """Whole or not at all. A link stays a link."""
    if not isinstance(target, Path):
        target.write_bytes(page.encode())
        return
    with writing_to(target):
        (file := Path(os.path.realpath(target))).parent.mkdir(parents=True, exist_ok=True)
        replace_file(file, page.encode())


def _is_empty_or_a_page(file: Place) -> bool:
    if isinstance(file, Path):
        with file.open("rb") as content:
            head = content.read(_HEAD_BYTES)
    else:
        head = file.read_bytes()[:_HEAD_BYTES]
    return not head or _MARK in head


def _data(comparison: Comparison, names: list[str], places: Mapping[str, Place]) -> dict[str, Any]:
    columns = [Column("state", "run", names, names), *comparison.columns]
    sorted_by = next((index for index, each in enumerate(columns) if each is comparison.sorted_by), None)
    return {
        "names": names,
        "columns": list(map(_described, columns)),
        "shared": [[each.title, next((x for x in each.cells if x != MISSING), MISSING)] for each in comparison.shared],
        "sortedBy": sorted_by,
        "highestFirst": comparison.highest_first,
        **curves_of(comparison),
        **samples_of(comparison.runs, [places[run["run"]] for run in comparison.runs]),
    }


def _described(column: Column) -> dict[str, Any]:
    return {
        "kind": column.kind,
        "title": column.title,
        "cells": column.cells,
        "ranks": column.ranks(),
        "isNumeric": column.is_numeric,
        "highestFirst": column.highest_first,
    }


def _printable(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _printable(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_printable, value))
    return printable(value) if isinstance(value, str) and not value.isprintable() else value


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    """By which the page's policy lets this script or style in, and no other."""
    return f"sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}"
