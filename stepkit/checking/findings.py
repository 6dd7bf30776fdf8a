"""What a check has to say."""

import re
from dataclasses import dataclass
from typing import Literal

from stepkit.base.errors import StepkitError
from stepkit.base.frames import WRITTEN_FRAME, place_of_error

# Each name is part of the JSON, and each title says what holds if the check passes.
CHECKS = {
    "runs": "It trains, evaluates and saves",
    "resume": "A resumed run ends with the same bits",
    "replicas": "One and two replicas give the same update",
    "frozen": "No Python value is frozen by tracing",
    "learning": "Every model learns as meant, and every optimizer and counter moves",
    "finite": "Every value is finite",
    "evaluation": "Evaluation changes nothing, and its examples are unseen",
    "retracing": "Tracing comes to an end",
    "gpu": "Nothing is known to fail on a GPU",
}

_LONGEST_MESSAGE = 500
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


def in_words(error: Exception) -> str:
    """An error with its place in the user's code, and without the frames that TensorFlow puts into messages."""
    if isinstance(error, StepkitError):
        return str(error)
    text = str(error).partition("Arguments received by")[0]
    message = re.sub(f"{WRITTEN_FRAME}|{_FILLER}", "", text, flags=re.MULTILINE)
    words = " ".join(message.split()).removeprefix(f"{type(error).__name__}: ")
    return f"{type(error).__name__}{place_of_error(error)}: {words[:_LONGEST_MESSAGE].rstrip('.')}."
