"""What a run's folder says of it, read without TensorFlow and without running any of its code."""

import itertools
import math
import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from stepkit.base.epoch import ROW_KEYS, Row
from stepkit.store.commits import CHECKPOINTS, Commits
from stepkit.store.lock import is_in_use
from stepkit.store.metadata import read_metadata
from stepkit.store.places.place import Place, names_in
from stepkit.store.results.best import Best
from stepkit.store.results.captions import Spans, caption_of
from stepkit.store.results.history import stored_rows

Overview = dict[str, Any]
_METADATA = ("config", "options", "devices", "plan", "threads", "precision", "versions")
_NOT_COMPARED = ("run_dir", "fresh", "allow_changes", "silence", "log")
_PICTURE = re.compile(r"(.*)-(\d{9,})\.png")


def overview_of(path: Place) -> Overview:
    metadata, history = read_metadata(path), stored_rows(path)
    is_dead = metadata["status"] == "running" and not is_in_use(path)
    names = dict.fromkeys(name for row in history for name in row if name not in ROW_KEYS)
    spans = metadata.get("captions", {})
    rows = {name: _comparable_rows(name, history, spans) for name in names}
    return {
        "run": str(path),
        "status": "killed" if is_dead else metadata["status"],
        **{name: metadata.get(name) for name in _METADATA},
        "epochs": history[-1]["epoch"] if history else 0,
        "checkpoints": Commits(path / CHECKPOINTS).whole(),
        "best": _best(metadata["options"].get("best"), history, spans),
        "metrics": {name: _extremes(name, rows[name]) for name in names},
        "captions": {name: text for name in names if (text := caption_of(spans, name, rows[name][-1]))},
        "history": [{name: value if math.isfinite(value) else None for name, value in row.items()} for row in history],
    }


def stored_pictures(run: Place) -> dict[str, dict[int, Place]]:
    """The files of the sample grids, by name and step."""
    pictures: dict[str, dict[int, Place]] = {}
    with suppress(OSError):  # They are only to look at.
        for match in filter(None, map(_PICTURE.fullmatch, sorted(names_in(run / "samples")))):
            pictures.setdefault(unquote(match[1]), {})[int(match[2])] = run / "samples" / match[0]
    return pictures


def settings_of(overview: Overview) -> dict[str, Any]:
    """The config and the options, flat, with what `auto` came to."""
    options = {name: value for name, value in overview["options"].items() if name not in _NOT_COMPARED}
    options |= {name: overview[name] for name in ("devices", "plan", "threads", "precision")}
    config = flattened(overview["config"])
    return config | {f"options.{name}" if name in config else name: value for name, value in options.items()}


def flattened(config: Any, name: str = "") -> dict[str, Any]:
    if not isinstance(config, dict):
        return {} if config is None and not name else {name or "config": config}
    return {path: each for key in config for path, each in flattened(config[key], f"{name}.{key}".lstrip(".")).items()}


def what_differs(overviews: list[Overview]) -> dict[str, list[Any]]:
    settings = list(map(settings_of, overviews))
    columns = {name: [each.get(name) for each in settings] for one in settings for name in one}
    return {name: values for name, values in columns.items() if any(each != values[0] for each in values)}


def _best(option: str | None, history: list[Row], spans: Spans) -> dict[str, Any] | None:
    if option is None or (row := (best := Best(option, None, history, spans)).row) is None:
        return None
    return {"metric": best.name, "value": row[best.name], "epoch": row["epoch"], "iteration": row["iteration"]}


def _comparable_rows(name: str, history: list[Row], spans: Spans) -> list[Row]:
    """Those that have the figure, since it was last measured in another way."""
    rows = [row for row in history if name in row]
    if not spans:
        return rows
    return [list(group) for _, group in itertools.groupby(rows, lambda row: caption_of(spans, name, row))][-1]


def _extremes(name: str, rows: list[Row]) -> dict[str, float | None]:
    values = [row[name] for row in rows]
    finite = list(filter(math.isfinite, values))
    last = values[-1] if math.isfinite(values[-1]) else None
    return {"last": last, "min": min(finite, default=None), "max": max(finite, default=None)}
