"""The limits on what a user types, so that a slip is refused at once instead of hanging the machine."""

import os
import re

from stepkit.base.errors import StepkitError, shown
from stepkit.base.urls import is_collapsed_url, is_url

MAX_COUNT = 2**63 - 1  # Steps are counted in int64.
MAX_THREADS = max(1024, os.cpu_count() or 1)
MAX_CPU_DEVICES = 128  # The step is traced once for each.
MAX_WAIT_DAYS = 36_500  # The system's timers overflow after 292 years.
MAX_CONFIG_BYTES = 2**20
MAX_DEPTH = 100
MAX_DIGITS = 300  # So that every whole number is also a float.

_MAX_PATH_BYTES = 4095
_MAX_NAME_BYTES = 255


def has_too_many_digits(value: object) -> bool:
    return isinstance(value, int) and abs(value) >= 10**MAX_DIGITS


def check_devices(devices: object) -> None:
    """Only the size of its numbers. Which devices there are is known once TensorFlow is imported."""
    asked = devices.lower().replace(" ", "") if isinstance(devices, str) else ""
    if (cpus := re.fullmatch(r"cpu:(\d+)", asked)) and float(cpus[1]) > MAX_CPU_DEVICES:
        raise StepkitError(
            f"devices is {shown(devices)}. Give at most cpu:{MAX_CPU_DEVICES}. Logical devices share the same cores, "
            "so cpu:2 is enough to try replicas."
        )
    if re.search(r"\d{10}", asked) or has_too_many_digits(devices):
        raise StepkitError(f"devices is {shown(devices)}. Give auto, cpu, cpu:2, gpu:0 or gpu:0,1.")


def check_path(name: str, path: str | os.PathLike[str]) -> None:
    text = os.fsdecode(path)
    if re.search(r"[\x00-\x1f\x7f-\x9f]", text):
        raise StepkitError(
            f"{name} is {shown(text)}, which holds a control character. Between double quotes a backslash starts "
            "one, as \\t does a tab. Write the path with forward slashes, or in TOML between single quotes."
        )
    check_path_length(name, text)


def check_path_length(name: str, path: str | os.PathLike[str]) -> None:
    """All that is asked of a path to read from, since what is on the disk must open whatever it is called."""
    text = os.fsdecode(path)
    if is_collapsed_url(text):
        raise StepkitError(
            f"{name} is {shown(text)}, which looks like a URL that has lost a slash, as one does in a pathlib.Path. "
            "Give it as a string with ://, or begin a local path with ./"
        )
    encoded = (text.partition("?")[0] if is_url(text) else text).encode(errors="replace")
    if len(encoded) > _MAX_PATH_BYTES or max(map(len, encoded.split(b"/"))) > _MAX_NAME_BYTES:
        raise StepkitError(
            f"{name} is {shown(text)}, which is too long. Give a path of at most {_MAX_PATH_BYTES:,} bytes, "
            f"with at most {_MAX_NAME_BYTES} in each name."
        )
