"""One line that says what a tool is doing, and goes when it is done."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

from stepkit.report.displays.kernel import Output, is_notebook
from stepkit.report.html import markup


@contextmanager
def telling(refreshes_per_second: float) -> Iterator[Callable[[str], None]]:
    """In a notebook or on a terminal. A file or a pipe gets nothing."""
    if not is_notebook():
        console = Console(stderr=True, force_jupyter=False)
        with console.status("starting", refresh_per_second=refreshes_per_second) as status:
            yield lambda doing: status.update(doing, spinner="dots")
        return
    output = Output()
    try:
        yield lambda doing: output.show(markup.page(markup.span(f"{doing} …", markup.DIM)), doing)
    finally:
        output.show("", "")
