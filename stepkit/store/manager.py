"""A run's `checkpoints` folder. At no moment does it hold less than the last complete checkpoint."""

import itertools
import os
import re
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger
from stepkit.store.checkpoint import FILES, MANIFEST, Checkpoint, Damaged, read_checkpoint, write_checkpoint
from stepkit.store.files import PARTIAL, flush_to_disk, writing_to
from stepkit.store.folder import is_run, read_metadata

_REPLACED = ".replaced"
_NAME = re.compile(r"\d{9,}")


class CheckpointManager:
    def __init__(self, path: Path) -> None:
        self.path = path

    def folder_of(self, iteration: int) -> Path:
        return self.path / f"{iteration:09d}"

    def folders(self) -> list[Path]:
        """Oldest first. One that holds only a user's own files is what rotation has left of a checkpoint."""
        named = (each for each in self.path.glob("*") if _NAME.fullmatch(each.name) and each.is_dir())
        ours = (each for each in named if any((each / name).exists() for name in FILES) or not any(each.iterdir()))
        return sorted(ours, key=lambda each: int(each.name))

    def newest(self, *, move_damaged: bool) -> tuple[Path, Checkpoint] | None:
        """The newest checkpoint that can be read, or None if there is none at all."""
        damaged: dict[Path, Damaged] = {}
        for folder in reversed(self.folders()):
            try:
                checkpoint = read_checkpoint(folder)
            except Damaged as error:
                damaged[folder] = error
                continue
            for each, why in damaged.items():
                moved = f" It was moved to {self._move_aside(each).name}." if move_damaged else ""
                logger.warning(f"The checkpoint {each} is damaged: {why}.{moved} Using {folder.name} instead.")
            return folder, checkpoint
        if damaged:
            reasons = "; ".join(f"{folder.name}: {why}" for folder, why in damaged.items())
            raise StepkitError(
                f"Every checkpoint in {self.path} is damaged ({reasons}). Put a copy of one back, or start "
                "over with --fresh."
            )
        return None

    def add(self, checkpoint: Checkpoint, iteration: int) -> None:
        folder = self.folder_of(iteration)
        aside, replaced = (folder.with_suffix(suffix) for suffix in (PARTIAL, _REPLACED))
        self.path.mkdir(exist_ok=True)
        self.tidy()  # Whatever stands under those names may be a link.
        try:
            aside.mkdir()
            write_checkpoint(checkpoint, aside)
            if os.path.lexists(folder):  # Saved before its epoch was evaluated, and now again after.
                folder.rename(replaced)
            aside.rename(folder)
            flush_to_disk(self.path)
        finally:
            self.tidy()

    def rotate(self, keep: int, spare: Container[int | None]) -> None:
        for folder in self.folders()[:-keep]:
            if int(folder.name) not in spare:
                _remove(folder)

    def tidy(self) -> None:
        """Clears away what an unfinished `add` has left."""
        for each in list(self.path.glob("*.*")):
            if not _NAME.fullmatch(each.stem):
                continue
            if each.suffix == _REPLACED and not os.path.lexists(each.with_suffix("")):
                each.rename(each.with_suffix(""))
            elif each.suffix in (PARTIAL, _REPLACED):
                _remove(each)
                if os.path.lexists(each):
                    self._move_aside(each, "kept")

    def _move_aside(self, folder: Path, label: str = "damaged") -> Path:
        names = (folder.with_suffix(f".{label}{number or ''}") for number in itertools.count())
        with writing_to(self.path):
            return folder.rename(next(name for name in names if not os.path.lexists(name)))


def _remove(folder: Path) -> None:
    """Only what stepkit and TensorFlow wrote: a user's file keeps its folder, and a link is the user's."""
    if folder.is_symlink() or not folder.is_dir():
        return
    for path in (*(folder / name for name in FILES), *folder.glob("state.*.tempstate*")):
        path.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def find_checkpoint(path: Path) -> tuple[Path, Checkpoint]:
    """From a run, its `checkpoints` folder or one checkpoint. It changes nothing there."""
    if not path.exists():
        raise StepkitError(f"{path} does not exist. Give the folder of a run or of a checkpoint.")
    if any((path / name).exists() for name in FILES[1:]) or ((path / MANIFEST).exists() and not is_run(path)):
        return path, read_whole(path)
    if is_run(path):
        read_metadata(path)  # Refuses a later format.
    found = CheckpointManager(path / "checkpoints" if is_run(path) else path).newest(move_damaged=False)
    if found is None:
        raise StepkitError(f"{path} holds no checkpoint. Give the folder of a run that has saved one.")
    return found


def read_whole(folder: Path) -> Checkpoint:
    try:
        return read_checkpoint(folder)
    except Damaged as why:
        raise StepkitError(f"The checkpoint {folder} is damaged: {why}. Use another one.") from None
