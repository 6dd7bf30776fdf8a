"""The result of a tool: its JSON as a dict, which shows itself to people."""

import io
from typing import Any

from rich.console import Console


class Printed(dict[str, Any]):
    def print_to(self, console: Console) -> None:
        raise NotImplementedError

    def __repr__(self) -> str:
        self.print_to(Console(file=(file := io.StringIO()), force_jupyter=False, force_terminal=False))
        return file.getvalue().rstrip()

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"{type(self).__name__} has no '{name}'. It has: {', '.join(self)}.")
        return self[name]
