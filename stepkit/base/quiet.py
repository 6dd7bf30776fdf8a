"""Hides the lines that TensorFlow prints at every start, and no others."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_STDERR = 2
_DATE = r"\d{4}-\d\d-\d\d [\d:.]+: "  # In an older TensorFlow, some lines begin so.
_RECORD_START = re.compile(rf"^(?=[IWEF]\d{{4}} |{_DATE}[IWEF] |WARNING: All log messages before absl)", re.MULTILINE)
_ROUTINE = re.compile(
    rf"I\d{{4}} |{_DATE}I |WARNING: All log messages before absl|.*(Unable to register cu|placer already registered)"
)
_NO_GPU = re.compile("cuInit|Could not find cuda drivers|Cannot dlopen some GPU libraries|TF-TRT")


@contextmanager
def quiet_start() -> Iterator[None]:
    """Holds back descriptor 2, which native code writes to before any log level applies."""
    sys.stderr.flush()
    original = os.dup(_STDERR)
    with tempfile.TemporaryFile("w+", errors="replace") as held:
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, _STDERR)
            os.close(original)
            held.seek(0)
            sys.stderr.write(without_noise(held.read(), gpu_expected=gpu_expected()))


def without_noise(output: str, *, gpu_expected: bool) -> str:
    return "".join(
        record
        for record in _RECORD_START.split(output)
        if not _ROUTINE.match(record) and (gpu_expected or not _NO_GPU.search(record))
    )


def gpu_expected() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg"))
