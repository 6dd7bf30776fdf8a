"""Where in the user's own code something has happened."""

import linecache
import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

WRITTEN_FRAME = r'^\s*File "(.+?)", line (\d+).*(?:\n {4,}(?!File ")\S.*)*'  # As in TensorFlow's messages.

_PACKAGE = Path(__file__).parents[1]


def last_place(frames: Iterable[tuple[str, object]]) -> str:
    """' at FILE, line N' for the innermost of the user's own frames, or nothing."""
    own = [(file, line) for file, line in frames if _is_users(Path(file))]
    return _place(*own[-1]) if own else ""


def place_of_error(error: BaseException) -> str:
    frames = [(each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)]
    return last_place([*frames, *re.findall(WRITTEN_FRAME, str(error), re.MULTILINE)])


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
