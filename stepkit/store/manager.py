"""Writes a run's checkpoints, and finds one that can be read, on a disk or at a URL."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stepkit.base.errors import StepkitError
from stepkit.base.log import logger
from stepkit.store.checkpoint import Checkpoint, Damaged, read_checkpoint, write_checkpoint
from stepkit.store.commits import CHECKPOINTS, FILES, MANIFEST, Commits
from stepkit.store.files import PARTIAL, writing_to
from stepkit.store.metadata import is_run, read_metadata
from stepkit.store.places.place import Place, names_in, require_present


class CheckpointManager(Commits):
    def newest(self, *, move_damaged: bool) -> tuple[Place, Checkpoint] | None:
        """The newest checkpoint that can be read, or None if there is none at all."""
        damaged: dict[Place, Damaged] = {}
        for folder in reversed(self.folders()):
            try:
                checkpoint = _read(folder)
            except Damaged as error:
                damaged[folder] = error
                continue
            for each, why in damaged.items():
                moved = f" It was moved to {self.move_aside(each, 'damaged').name}." if move_damaged else ""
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
        """On a disk."""
        aside = Path(f"{self.folder_of(iteration)}{PARTIAL}")
        self._fence()
        aside.parent.mkdir(exist_ok=True)
        self.tidy()  # Whatever stands under those names may be a link.
        try:
            aside.mkdir()
            write_checkpoint(checkpoint, aside)
            self.commit(aside, iteration)
        except BaseException:
            self.tidy()
            raise


@contextmanager
def on_disk(checkpoint: Place) -> Iterator[Path]:
    """One at a URL is downloaded: for the while, or for good into the working copy of its run, if it is sound."""
    if isinstance(checkpoint, Path):
        yield checkpoint
        return
    with tempfile.TemporaryDirectory(prefix="stepkit-") as scratch:
        folder = checkpoint.copy or Path(scratch)
        try:
            for name in FILES:
                with writing_to(folder), suppress(FileNotFoundError):  # The reader names what is missing.
                    if not (folder / name).exists():
                        (checkpoint / name).download(folder / name)
            yield folder
        except Damaged:
            shutil.rmtree(folder, ignore_errors=True)
            raise


def find_checkpoint(path: Place) -> tuple[Place, Checkpoint]:
    """From a run, its `checkpoints` folder or one checkpoint. It changes nothing there."""
    require_present(path, "Give the folder of a run or of a checkpoint.")
    names, is_a_run = set(names_in(path)), is_run(path)
    if not names.isdisjoint(FILES[1:]) or (MANIFEST in names and not is_a_run):
        return path, read_whole(path)
    if is_a_run:
        read_metadata(path)  # Refuses a later format.
    found = CheckpointManager(path / CHECKPOINTS if is_a_run else path).newest(move_damaged=False)
    if found is None:
        raise StepkitError(f"{path} holds no checkpoint. Give the folder of a run that has saved one.")
    return found


def read_whole(folder: Place) -> Checkpoint:
    try:
        return _read(folder)
    except Damaged as why:
        raise StepkitError(f"The checkpoint {folder} is damaged: {why}. Use another one.") from None


def _read(folder: Place) -> Checkpoint:
    with on_disk(folder) as here:
        return read_checkpoint(here)
