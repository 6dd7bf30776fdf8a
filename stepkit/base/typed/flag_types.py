"""The types of the options, with how each reads as a flag. The help would otherwise spell out each union."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import arg
from tyro.constructors import PrimitiveConstructorSpec

Count = Annotated[int | None, arg(metavar="INT")]
PathOrUrl = Annotated[str | Path | None, arg(metavar="PATH")]
StepsOrTime = Annotated[int | str | None, arg(metavar="STEPS|TIME")]
Names = Annotated[str | Sequence[str] | None, arg(metavar="NAMES")]
# Text in a flag. From Python also a strategy, whose type would import TensorFlow.
Devices = Annotated[
    Any,
    PrimitiveConstructorSpec(
        nargs=1,
        metavar="STR",
        instance_from_str=lambda words: words[0],
        is_instance=lambda value: True,
        str_from_instance=lambda value: [str(value)],
    ),
]
