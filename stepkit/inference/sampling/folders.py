"""A folder of numbered pictures. A draw replaces all the samples in it, and nothing else."""

import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stepkit.base.log import logger
from stepkit.inference.outputs import in_the_way, require_no_input, require_room_for
from stepkit.inference.sampling.pictures import is_marked
from stepkit.store.files import writing_to
from stepkit.store.places.place import Place, for_each, names_in

_NUMBERED = re.compile(r"([0-9]{6}|[1-9][0-9]{6,})\.png")


def png_name(number: int) -> str:
    """The same for any count."""
    return f"{number:06}.png"


class PictureFolder:
    def __init__(self, place: Place, count: int, inputs: Sequence[str]) -> None:
        self._place = place
        self._count = count
        self._inputs = inputs
        self._leftovers: list[str] = []
        self._strangers: list[str] = []

    def survey(self) -> None:
        """Refuses a file that is in the way, and notes those that lie beyond the count."""
        require_room_for(self._place / png_name(0))
        with writing_to(self._place):
            names = sorted(name for name in names_in(self._place) if not name.startswith("."))
        if names and self._count:
            require_no_input(self._place, self._inputs)
        self._leftovers, self._strangers = [], []
        for name in filter(_NUMBERED.fullmatch, names):
            is_sample = self._is_sample(name)
            if int(Path(name).stem) >= self._count:
                (self._leftovers if is_sample else self._strangers).append(name)
            elif not is_sample:
                raise in_the_way(self._place / name)
        if self._leftovers:
            require_no_input(self._place, self._inputs)

    def fill_from(self, stage: Path) -> None:
        place = self._place
        with writing_to(place):
            if isinstance(place, Path):
                place.mkdir(exist_ok=True)
                for name in names_in(stage):
                    shutil.move(stage / name, place / name)  # It may be a link to another disk.
            else:
                for_each(place, lambda name: (place / name).upload(stage / name), names_in(stage))

    def remove_leftovers(self) -> None:
        """They would pass for a part of this draw."""
        with writing_to(self._place):
            for_each(self._place, lambda name: (self._place / name).unlink(missing_ok=True), self._leftovers)
        if self._leftovers:
            logger.info(f"Removed {len(self._leftovers):,} of an earlier draw's pictures from {self._place}.")
        if self._strangers:
            logger.warning(
                f"{self._place} also holds pictures that are not of this draw, from {self._strangers[0]} on. They "
                "stay, since stepkit did not write them, or they have changed."
            )

    def _is_sample(self, name: str) -> bool:
        with suppress(OSError):
            return (self._place / name).is_file() and is_marked((self._place / name).read_bytes())
        return False
