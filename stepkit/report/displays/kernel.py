"""An output of a notebook's cell that can be replaced. It needs no widgets, so every front end shows it."""

import sys
import uuid


def is_notebook() -> bool:
    """IPython in a terminal has no kernel, and Spyder's console cannot replace an output."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None and "spyder_kernels" not in sys.modules


class Output:
    def __init__(self) -> None:
        self._id = uuid.uuid4().hex  # A run's seed has no say in it.
        self._is_shown = False

    def show(self, html: str, plain: str) -> None:
        from IPython.display import publish_display_data

        content = {"text/html": html, "text/plain": plain}
        publish_display_data(content, transient={"display_id": self._id}, update=self._is_shown)
        self._is_shown = True
