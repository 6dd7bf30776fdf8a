"""What a trial's output says went wrong in its last start."""

import re
from contextlib import suppress
from pathlib import Path

from stepkit.base.errors import readable

START = "==== "  # Begins the line that stands before each start.

_TAIL_BYTES = 2**18
_RAISED = re.compile(r"^(Error: .+)|^ *((?:\w+\.)*\w*(?:Error|Exception|Exit)\b(?:: .*)?)$", re.MULTILINE)


def error_in(output: Path) -> str | None:
    said = _last_start(output)
    trace = said.rpartition("Traceback (most recent call last):\n")[2]
    if not (errors := list(_RAISED.finditer(trace))):
        unindented = [line for line in trace.splitlines() if line[:1].strip()] if trace != said else []
        return readable(unindented[0]) if unindented else None
    last = errors[-1]  # AutoGraph puts the user's own error after its frames.
    return readable(last[1].removeprefix("Error: ") if last[1] else _with_its_point(last[2], trace[last.end() :]))


def warnings_in(output: Path) -> list[str]:
    return re.findall(r"^Warning: (.+)", _last_start(output), re.MULTILINE)


def last_words_in(output: Path) -> str:
    return readable(_last_start(output).strip().rpartition("\n")[2])


def _with_its_point(heading: str, rest: str) -> str:
    """TensorFlow says "Graph execution error:", then its frames, and only then what happened."""
    lines = [line.strip() for line in rest.splitlines() if line.strip() and not line.strip().startswith("[[")]
    return f"{heading} {lines[-1]}" if heading.endswith(":") and lines else heading


def _last_start(output: Path) -> str:
    with suppress(OSError), output.open("rb") as file:
        file.seek(max(0, output.stat().st_size - _TAIL_BYTES))
        return re.split(rf"(?m)^{START}\d{{4}}-.*\n", file.read().decode(errors="replace"))[-1]
    return ""
