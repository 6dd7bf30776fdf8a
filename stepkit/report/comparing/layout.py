"""Tables for a terminal of any width. Nothing is left out, and no line ends inside a number."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len, chop_cells
from rich.text import Text

from stepkit.base.errors import printable

_GAP = 2
_LEAST_ROOM = 24  # For text that is wrapped beside its label. Failing that, it goes below.
_PIECE = re.compile(r"[-+]?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?|[^\W\d]+|.")


@dataclass(frozen=True)
class Strip:
    """A column, with its title as the first cell."""

    cells: Sequence[str]
    is_numeric: bool = False

    @property
    def width(self) -> int:
        return max(cell_len(printable(each)) for each in self.cells)

    def padded(self) -> list[str]:
        width, cells = self.width, map(printable, self.cells)
        spaced = ((each, " " * (width - cell_len(each))) for each in cells)
        return [space + each if self.is_numeric else each + space for each, space in spaced]


def width_of(strips: Sequence[Strip]) -> int:
    return sum(each.width for each in strips) + _GAP * (len(strips) - 1)


def table(names: Strip, strips: Sequence[Strip], width: int) -> list[Text]:
    """Columns that do not fit continue in a table below, under the names again, or under numbers for long names."""
    if width_of([names, *strips]) <= width or names.width <= width // 2:
        key, rest = names, list(strips)
    else:
        key, rest = Strip(["#", *map(str, range(1, len(names.cells)))], is_numeric=True), [names, *strips]
    return [_block(key, group, width) for group in _groups(key, rest, width)]


def paragraph(words: str, width: int) -> Text:
    return Text("\n".join(_wrapped(printable(words), width)))


def labelled(labels: Strip, values: Strip, width: int) -> Text:
    """Each value is wrapped beside its label."""
    indent = labels.width + _GAP
    lines = []
    for label, value in zip(labels.padded(), map(printable, values.cells), strict=True):
        if width - indent >= min(_LEAST_ROOM, values.width):
            lines.append(label + " " * _GAP + f"\n{' ' * indent}".join(_wrapped(value, width - indent)))
        else:
            lines.append("\n".join([*_wrapped(label.strip(), width), *_wrapped(value, width)]))
    return _under_a_heading(lines)


def _groups(key: Strip, strips: Sequence[Strip], width: int) -> Iterator[list[Strip]]:
    group, used = list[Strip](), key.width
    for strip in strips:
        if group and used + _GAP + strip.width > width:
            yield group
            group, used = [], key.width
        group.append(strip)
        used += _GAP + strip.width
    yield group


def _block(key: Strip, strips: list[Strip], width: int) -> Text:
    if width_of([key, *strips]) > width:
        return labelled(key, strips[0], width)
    rows = zip(*(each.padded() for each in (key, *strips)), strict=True)
    return _under_a_heading([(" " * _GAP).join(row) for row in rows])


def _under_a_heading(lines: list[str]) -> Text:
    return Text.assemble((lines[0].rstrip(), "bold"), *(f"\n{each.rstrip()}" for each in lines[1:]))


def _wrapped(words: str, width: int) -> list[str]:
    if cell_len(words) <= width:
        return [words]
    lines = [""]
    for piece in _pieces(words, width):
        if cell_len(lines[-1] + piece) <= width or not lines[-1]:
            lines[-1] += piece
        else:
            lines.append(piece.strip())
    return [each.rstrip() for each in lines if each]


def _pieces(words: str, width: int) -> Iterator[str]:
    """Whole words, but for those that are longer than a line. A number is never taken apart."""
    for word in re.findall(r"\S+|\s", words):
        for piece in [word] if cell_len(word) <= width else _PIECE.findall(word):
            yield from [piece] if re.search(r"\d", piece) else chop_cells(piece, max(2, width))
