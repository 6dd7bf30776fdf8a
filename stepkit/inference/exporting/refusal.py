"""Why one model gets no file."""

import re

_LONGEST_CAUSE = 200


class NotExportable(Exception):
    """Its message has the cause and the fix. The other models are still written."""


def gist(error: object) -> str:
    """The start of a library's message, as a sentence on one line."""
    words = re.sub(r"\x1b\[\d+m", "", str(error) or repr(error)).split()  # Keras sets a part of its message in bold.
    return f"{' '.join(words)[:_LONGEST_CAUSE].rstrip('. ')}."
