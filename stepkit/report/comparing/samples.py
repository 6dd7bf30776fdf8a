"""The runs' sample grids for the page. They share one budget, so more runs get fewer moments each."""

import base64
import bisect
import io
import statistics
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from PIL import Image

from stepkit.report.overview import Overview, stored_pictures
from stepkit.store.places.place import Place, for_each

_BUDGET_BYTES = 7_500_000  # As base64 that is 10 MB, which mail still takes.
_LEAST_FRAMES, _MOST_FRAMES = 6, 100
_LARGEST_SIDE, _SMALLEST_SIDE = 768, 16
_QUALITIES = (75, 50)
_SLACK = 1.2  # A frame may be this much larger than the usual one before it loses quality.

Files = dict[int, Place]  # By step.


def samples_of(runs: Sequence[Overview], places: Sequence[Place]) -> dict[str, Any]:
    """For each name of samples, the frames of each run. Equal pictures are stored once."""
    stored = list(map(stored_pictures, places))
    allowance = _BUDGET_BYTES // max(1, sum(map(len, stored)))
    pictures: dict[str, int] = {}
    reels = []
    for name in dict.fromkeys(name for each in stored for name in each):
        files = [each.get(name, {}) for each in stored]
        count, frames = _frame_count(files, allowance), []
        for run, own in zip(runs, files, strict=True):
            sources = _sources(_evenly(own, count), allowance)
            frames.append([
                {"step": step, "epoch": _epoch_at(step, run), "picture": pictures.setdefault(source, len(pictures))}
                for step, source in sorted(sources.items())
            ])  # fmt: skip
        if any(frames):
            reels.append({"name": name, "frames": frames, "isThinned": any(len(own) > count for own in files)})
    return {"reels": reels, "pictures": list(pictures)}


def _frame_count(files: list[Files], allowance: int) -> int:
    """The same for all runs, so that they are seen at the same steps."""
    lasts = [own[max(own)] for own in files if own]
    opened = filter(None, map(_opened, _evenly(dict(enumerate(lasts)), 5).values()))
    usual = statistics.fmean([len(_webp(image, _QUALITIES[0])) for _, image in opened] or [1])
    return min(_MOST_FRAMES, max(_LEAST_FRAMES, int(allowance / usual / _SLACK)))


def _evenly(files: Files, count: int) -> Files:
    """With the first and the last."""
    steps = sorted(files)
    if len(steps) > count:
        steps = [steps[round(index * (len(steps) - 1) / (count - 1))] for index in range(count)]
    return {step: files[step] for step in steps}


def _sources(files: Files, allowance: int) -> dict[int, str]:
    sources = {}

    def add(step: str) -> None:
        if opened := _opened(files[int(step)]):
            kind, content = _within(allowance // len(files), *opened)
            sources[int(step)] = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"

    if files:
        for_each(files[max(files)], add, map(str, files))
    return sources


def _opened(file: Place) -> tuple[bytes, Image.Image] | None:
    """None if it is damaged or gone, which must not cost the whole page."""
    with suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        original = Image.open(io.BytesIO(png := file.read_bytes()), formats=["PNG"])
        image = original.convert("RGBA" if original.has_transparency_data else "RGB")
        image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        return png, image
    return None


def _within(most_bytes: int, png: bytes, image: Image.Image) -> tuple[str, bytes]:
    """The file itself if it fits. Otherwise it loses quality, and then size."""
    if len(png) <= most_bytes:
        return "png", png
    while True:
        for quality in _QUALITIES:
            if len(content := _webp(image, quality)) <= most_bytes or max(image.size) <= _SMALLEST_SIDE:
                return "webp", content
        side = int(max(image.size) * min(0.9, (most_bytes / len(content)) ** 0.5))
        image.thumbnail((max(side, _SMALLEST_SIDE),) * 2)


def _webp(image: Image.Image, quality: int) -> bytes:
    image.save(file := io.BytesIO(), "WEBP", quality=quality, method=2)
    return file.getvalue()


def _epoch_at(step: int, run: Overview) -> int:
    """The epoch that the step ends or lies in."""
    index = bisect.bisect_left(run["history"], step, key=lambda row: row["iteration"])
    return run["history"][index]["epoch"] if index < len(run["history"]) else run["epochs"] + 1
