"""For MkDocs: griffe shows `>>>` lines as code only under the heading "Examples"."""

from typing import Any

import griffe


class ExamplesAsCode(griffe.Extension):  # type: ignore[misc]
    def on_instance(self, *, obj: Any, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
