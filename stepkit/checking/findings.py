"""What a check has to say."""

import linecache
import re
import sysconfig
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from stepkit.base.errors import StepkitError

# Each name is part of the JSON, and each title says what holds if the check passes.
CHECKS = {
    "runs": "It trains, evaluates and saves",
    "resume": "A resumed run ends with the same bits",
    "replicas": "One and two replicas give the same update",
    "frozen": "No Python value is frozen by tracing",
    "learning": "Every model, optimizer and counter moves",
    "finite": "Every value is finite",
    "evaluation": "Evaluation changes nothing, and its examples are unseen",
    "retracing": "Tracing comes to an end",
    "gpu": "Nothing is known to fail on a GPU",
}

_PACKAGE = Path(__file__).parents[1]
_LONGEST_MESSAGE = 500
_FRAME = r'^\s*File "(.+?)", line (\d+).*(?:\n {4,}\S.*)*'
_FILLER = r"\x1b\[\d+m|in user code:|Graph execution error:|Detected at node .*|Traceback \(.*|\[\[.*|\{\{.*?\}\}"


@dataclass(frozen=True)
class Finding:
    check: str
    severity: Literal["fault", "warning"]
    message: str  # The cause, what it concerns, and the fix.


def fault(check: str, message: str) -> Finding:
    return Finding(check, "fault", message)


def warning(check: str, message: str) -> Finding:
    return Finding(check, "warning", message)


def some_of(names: Iterable[object], most: int = 4) -> str:
    distinct = list(dict.fromkeys(map(str, names)))
    return ", ".join(distinct[:most]) + (f" and {len(distinct) - most} more" if len(distinct) > most else "")


def last_place(frames: Iterable[tuple[str, object]]) -> str:
    """' at FILE, line N' for the innermost of the user's own frames, or nothing."""
    own = [(file, line) for file, line in frames if _is_users(Path(file))]
    return _place(*own[-1]) if own else ""


def in_words(error: Exception) -> str:
    """An error with its place in the user's code, and without the frames that TensorFlow puts into messages."""
    if isinstance(error, StepkitError):
        return str(error)
    frames = [(each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)]
    place = last_place([*frames, *re.findall(_FRAME, str(error), re.MULTILINE)])
    message = re.sub(f"{_FRAME}|{_FILLER}", "", str(error).partition("Arguments received by")[0], flags=re.MULTILINE)
    words = " ".join(message.split()).removeprefix(f"{type(error).__name__}: ")
    return f"{type(error).__name__}{place}: {words[:_LONGEST_MESSAGE].rstrip('.')}."


def _place(file: str, line: object) -> str:
    """The name that a cell's code is given means nothing to its author."""
    if not Path(file).is_file() and (code := linecache.getline(file, int(str(line))).strip()):
        return f" at `{code}`, line {line} of its cell"
    return f" at {Path(file).name}, line {line}"


def _is_users(file: Path) -> bool:
    if file.is_relative_to(_PACKAGE):
        return file.is_relative_to(_PACKAGE / "recipes")
    is_library = any(file.is_relative_to(sysconfig.get_path(kind)) for kind in ("stdlib", "purelib", "scripts"))
    is_generated = file.name.startswith(("<", "__autograph_")) and "-input-" not in file.name  # As a cell is named.
    return not is_library and not is_generated
