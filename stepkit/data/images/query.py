"""What `images` was asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepkit.base.errors import StepkitError, shown
from stepkit.base.typed.spans import is_count
from stepkit.data.images.pixels import Shape

Name = str | Path
Size = int | tuple[int, int] | None
Key = Any  # Of a paired folder: its position in a tuple, or its key in a dict.


@dataclass(frozen=True)
class ImageQuery:
    """The arguments of one call of `images`."""

    name: Name | Sequence[Name] | Mapping[Key, Name]
    batch_size: int
    split: str
    labels: bool
    size: Size | Mapping[Key, Size]
    channels: int | Sequence[int | None] | Mapping[Key, int | None] | None
    classes: int | None
    holdout: float | None
    drop_remainder: bool
    shuffle: bool | None
    masks: Key | Sequence[Key] | None

    @property
    def is_paired(self) -> bool:
        return isinstance(self.name, tuple | list | Mapping)

    @property
    def names(self) -> dict[Key, Any]:
        if isinstance(self.name, Mapping):
            return dict(self.name)
        return dict(enumerate(self.name)) if isinstance(self.name, tuple | list) else {0: self.name}

    def packed(self, sides: list[Any]) -> Any:
        """One value for each name, in the form in which the names came."""
        if isinstance(self.name, Mapping):
            return dict(zip(self.name, sides, strict=True))
        return tuple(sides) if self.is_paired else sides[0]


def asked_shape(found: Shape, size: Any, channels: Any) -> Shape:
    sides = found[:2] if size is None else size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(map(is_count, sides)) or channels not in (None, 1, 3):
        raise StepkitError(
            f"size is {shown(size)} and channels is {shown(channels)}. Give a size of 1 or more, and 1 or 3 channels."
        )
    return Shape(sides[0], sides[1], channels or found.channels)
