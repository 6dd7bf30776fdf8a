"""Lays out a table so that no cell is cut or folded, however narrow the terminal is."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from stepkit.base.errors import printable

_GAP = "  "


def table(rows: Sequence[Sequence[str]], width: float) -> Iterator[Text]:
    """The first row is the header. Columns that do not fit go on below, each time beside the first one."""
    first, *others = (_padded(column) for column in zip(*rows, strict=True))
    blocks = [[first]]
    for column in others:
        if len(blocks[-1]) > 1 and cell_len(_GAP.join(each[0] for each in (*blocks[-1], column))) > width:
            blocks.append([first])
        blocks[-1].append(column)
    for block in blocks:
        for index, cells in enumerate(zip(*block, strict=True)):
            yield from _lines(cells, width, "" if index else "dim")
        yield Text()


def _padded(column: Sequence[str]) -> list[str]:
    cells = list(map(printable, column))
    widest = max(map(cell_len, cells))
    return [cell + " " * (widest - cell_len(cell)) for cell in cells]


def _lines(cells: Sequence[str], width: float, style: str) -> Iterator[Text]:
    """Where even two columns are too many, a cell gets a line of its own."""
    line = _GAP.join(cells).rstrip()
    for each in [line] if cell_len(line) <= width else cells:
        yield Text(each.rstrip(), style)
