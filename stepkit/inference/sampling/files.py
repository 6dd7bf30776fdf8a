"""Writes a draw as it comes: a PNG for each picture, and one file for all other rows."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from stepkit.base.errors import StepkitError, listing
from stepkit.base.log import logger
from stepkit.inference.outputs import is_file_type, names_folder, require_free, staged
from stepkit.inference.prediction_files import Named, writer_for
from stepkit.inference.sampling.draw import Draw
from stepkit.inference.sampling.folders import PictureFolder, png_name
from stepkit.inference.sampling.pictures import Range, Scale, is_picture, marked_png, range_of
from stepkit.report.records import file_name
from stepkit.store.files import writing_to
from stepkit.store.places.place import Place, is_taken, place_of

_ARRAY_FILE = "samples.npz"


def write_samples(draw: Draw, typed: str, pixel_range: Range | None, inputs: Sequence[str]) -> list[str]:
    """Says what it wrote. Nothing is replaced before all are drawn."""
    out, is_file = place_of(typed), _names_array_file(typed)
    scales = {} if is_file else dict(_scales(draw, pixel_range))
    others = {name: rows[:1] for name, rows in draw.source.trial.items() if name not in scales}
    file = out if is_file else out / _ARRAY_FILE
    homes = {name: out if len(scales) == 1 else out / file_name(name) for name in scales}
    folders = {name: PictureFolder(home, draw.count, inputs) for name, home in homes.items()}
    emptied = [] if is_file or len(scales) == 1 else [PictureFolder(out, 0, inputs)]
    write = writer_for(Path(file.name).suffix)

    def require_all_free() -> None:
        for folder in (*folders.values(), *emptied):
            folder.survey()
        if others:
            require_free(file, inputs)

    require_all_free()
    with _scratch_in(file.parent) as scratch:
        if others:
            with writing_to(file.parent):
                write(scratch / "trial", others, [])  # The format may not take them, and the work may be long.
        spool, stages = _Spool(scratch), {name: scratch / f"pictures-{at}" for at, name in enumerate(scales)}
        for first, name, rows in draw.blocks():
            with writing_to(file.parent):
                _stage(scales[name].pixels(rows), first, stages[name]) if name in scales else spool.add(name, rows)
        require_all_free()
        if others:
            with staged(file) as aside:
                write(aside, spool.arrays(), [])
        for name, folder in folders.items():
            folder.fill_from(stages[name])
    for folder in (*folders.values(), *emptied):
        folder.remove_leftovers()
    if not others and is_taken(file):
        logger.warning(f"{file} is not of this draw, and stays as it was.")
    pictures = [f"{draw.count:,} picture{'s' * (draw.count > 1)} to {home}" for home in homes.values()]
    return [*pictures, *[f"{draw.count:,} row{'s' * (draw.count > 1)} of {listing(others)} to {file}"] * bool(others)]


def _names_array_file(typed: str) -> bool:
    suffix = "" if names_folder(typed) else Path(place_of(typed).name).suffix.lower()
    if is_file_type(suffix) and suffix not in (".npz", ".npy", ".csv"):
        raise StepkitError(
            f"Samples cannot be written as one {suffix} file. Give --out a folder, which gets a PNG for each picture, "
            "or end it with .npz, .npy or .csv."
        )
    return is_file_type(suffix)


def _scales(draw: Draw, given: Range | None) -> Iterator[tuple[str, Scale]]:
    is_promised = draw.source.method == "samples"
    for name, rows in draw.source.trial.items():
        if is_picture(rows, is_promised=is_promised or given is not None):
            black, white = given or range_of(rows, is_promised=is_promised)
            if given is None and rows.dtype != np.uint8 and (black, white) != (0, 1):
                logger.info(f"In '{name}', {black} is taken for black and {white} for white. --pixel-range sets that.")
            yield name, Scale(name, (black, white))


def _stage(pixels: np.ndarray, first: int, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for number, picture in enumerate(pixels, first):
        (folder / png_name(number)).write_bytes(marked_png(picture))


@contextmanager
def _scratch_in(folder: Place) -> Iterator[Path]:
    """On the disk that the files are for, since the system's own may be memory."""
    with writing_to(folder):
        if isinstance(folder, Path):
            folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".stepkit-", dir=folder if isinstance(folder, Path) else None)
    with scratch as path:
        yield Path(path)


class _Spool:
    """Keeps rows of numbers on the disk until all are there."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._blocks: dict[str, list[np.ndarray]] = {}  # Of those on the disk, one with no rows, for its form.

    def add(self, name: str, rows: np.ndarray) -> None:
        blocks = self._blocks.setdefault(name, [])
        if rows.dtype.kind in "US" or not rows.size:  # Texts differ in width from block to block.
            blocks.append(rows)
            return
        blocks[:] = [rows[:0]]
        with self._file(name).open("ab") as file:
            file.write(rows.tobytes())

    def arrays(self) -> Named:
        return {
            name: np.concatenate(blocks) if len(blocks[0]) else self._mapped(name, blocks[0])
            for name, blocks in self._blocks.items()
        }

    def _mapped(self, name: str, like: np.ndarray) -> np.ndarray:
        return np.asarray(np.memmap(self._file(name), like.dtype, "r")).reshape(-1, *like.shape[1:])

    def _file(self, name: str) -> Path:
        return self._folder / f"rows-{list(self._blocks).index(name)}"
