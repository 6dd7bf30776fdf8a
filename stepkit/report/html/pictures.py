"""Grids of samples inside the HTML itself, at a bounded size."""

import base64
import io
import itertools
from collections.abc import Mapping

from PIL import Image

from stepkit.report.html import markup

_MOST_PICTURES = 8
_LEAST_SIDE, _MOST_SIDE = 200, 512
_MOST_BYTES = 400_000  # For all together.


def pictures(pngs: Mapping[str, bytes]) -> str:
    shown = dict(itertools.islice(pngs.items(), _MOST_PICTURES))
    figures = [_figure(name, png, _MOST_BYTES // len(shown)) for name, png in shown.items()]
    rest = [markup.span(f"and {len(pngs) - len(shown):,} more", markup.DIM)] if len(pngs) > len(shown) else []
    return markup.row(figures + rest, gap="4px 12px")


def _figure(name: str, png: bytes, most_bytes: int) -> str:
    image: Image.Image = Image.open(io.BytesIO(png))
    kind, content = "png", png
    if max(image.size) > _MOST_SIDE or len(png) > most_bytes:
        image = image.convert("RGB")
        image.thumbnail((_MOST_SIDE, _MOST_SIDE))
        kind, content = "jpeg", _jpeg(image, most_bytes)
    width = image.width * -(-_LEAST_SIDE // max(image.size))
    source, label = f"data:image/{kind};base64,{base64.b64encode(content).decode()}", markup.shortened(name)
    style = "display:block;max-width:100%;image-rendering:pixelated"
    picture = f'<img src="{source}" alt="{markup.escaped(label)}" width="{width}" style="{style}">'
    return markup.block(markup.span(label, markup.BOLD)) + picture


def _jpeg(image: Image.Image, most_bytes: int) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue() if file.tell() <= most_bytes else _jpeg(image.reduce(2), most_bytes)
