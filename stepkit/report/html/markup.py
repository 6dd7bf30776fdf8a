"""The pieces of an output. Each function takes plain text, unless its argument is called `html`."""

import html as entities
from collections.abc import Iterable, Mapping, Sequence

from stepkit.report import text

DIM = "opacity:.7"
BOLD = "font-weight:600"
# Each has enough contrast on white and on black.
BLUE, ORANGE, GREEN, RED, PURPLE = "#3584e4", "#d9730d", "#2a9d55", "#e5484d", "#a35bd6"

_MOST_VALUES = 60
_LONGEST_NAME = 80


def escaped(words: object) -> str:
    return entities.escape(text.printable(str(words)))


def page(*html: str) -> str:
    """The classes keep MathJax away from a name with dollar signs."""
    style = "font:13px/1.5 system-ui,sans-serif;font-variant-numeric:tabular-nums;overflow-wrap:anywhere"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(html)}</div>'


def block(html: str, style: str = "") -> str:
    return f'<div style="margin:4px 0;{style}">{html}</div>' if html else ""


def span(words: object, style: str = "") -> str:
    return f'<span style="{style}">{escaped(words)}</span>'


def row(html: Iterable[str], gap: str = "0 16px") -> str:
    """Side by side, and wrapped where the output is narrow."""
    cells = "".join(f"<div>{each}</div>" for each in html if each)
    return block(cells, f"display:flex;flex-wrap:wrap;align-items:flex-end;gap:{gap}")


def facts(pairs: Iterable[tuple[str, str]]) -> str:
    return row(f"{span(label, DIM)} {escaped(value)}" for label, value in pairs)


def values(by_name: Mapping[str, float]) -> str:
    pairs = [(shortened(name), value) for name, value in text.pairs(by_name)]
    rest = [("and", f"{len(pairs) - _MOST_VALUES:,} more")] if len(pairs) > _MOST_VALUES else []
    return facts(pairs[:_MOST_VALUES] + rest)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], marked: int | None) -> str:
    def line(tag: str, cells: Sequence[str], style: str = "") -> str:
        padded = [*cells, *[""] * (len(headings) - len(cells))]
        style = f"padding:2px 8px;text-align:right;white-space:nowrap;{style}"
        return "<tr>" + "".join(f'<{tag} style="{style}">{escaped(each)}</{tag}>' for each in padded) + "</tr>"

    body = (line("td", cells, f"color:{GREEN};{BOLD}" * (index == marked)) for index, cells in enumerate(rows))
    whole = f"<thead>{line('th', headings)}</thead><tbody>{''.join(body)}</tbody>"
    return block(f'<table style="font:inherit;color:inherit;margin:0">{whole}</table>', "overflow-x:auto")


def bar(share: float | None) -> str:
    """With no share it only holds its place."""
    filled = f'<div style="height:6px;width:{min(1.0, share or 0):.1%};background:{BLUE};border-radius:3px"></div>'
    return block(filled, "max-width:560px;background:rgba(128,128,128,.25);border-radius:3px")


def shortened(name: str) -> str:
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[-half:]}"
