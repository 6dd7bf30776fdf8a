"""What trials have found on this machine, kept in the user's cache. Any of it may be lost or deleted."""

import hashlib
import json
import os
import platform
import re
import uuid
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, TypeVar

import cattrs
import tensorflow as tf

from stepkit.distribute.devices import core_count

Finding = TypeVar("Finding")

_SETTINGS = ("TF_ENABLE_ONEDNN_OPTS", "TF_NUM_INTEROP_THREADS", "TF_XLA_FLAGS", "XLA_FLAGS")


class Remembered(Generic[Finding]):
    """One dataclass about one subject, which is known by its `repr`."""

    def __init__(self, kind: type[Finding], subject: Any) -> None:
        self._kind = kind
        self._name = digest((kind.__name__, subject, _machine())) + ".json"

    def read(self) -> Finding | None:
        with suppress(OSError, RuntimeError, TypeError, ValueError, cattrs.BaseValidationError):
            return cattrs.structure(json.loads((_folder() / self._name).read_bytes()), self._kind)
        return None

    def write(self, finding: Finding) -> None:
        with suppress(OSError, RuntimeError):  # The latter is for a user without a home.
            _folder().mkdir(parents=True, exist_ok=True)
            aside = _folder() / f"{uuid.uuid4().hex}.partial"  # Several runs may write at once.
            aside.write_text(json.dumps(cattrs.unstructure(finding)))
            aside.replace(_folder() / self._name)


def digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _folder() -> Path:
    own = os.environ.get("STEPKIT_CACHE")
    return Path(own) if own else Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stepkit")


def _machine() -> list[Any]:
    """By its kind and not by its name, so that like nodes of a cluster share what one has found."""
    processor: Any = platform.machine()
    with suppress(OSError):
        processor = set(re.findall(r"^(?:model name|flags|CPU part)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
    gpus = [tf.config.experimental.get_device_details(each) for each in tf.config.get_visible_devices("GPU")]
    return [sorted(processor), core_count(), gpus, tf.__version__, version("stepkit"), *map(os.environ.get, _SETTINGS)]
