"""`run.json`: what makes a folder a run, and the number of its format."""

import json
import os
from pathlib import Path
from typing import Any

from stepkit.base.errors import StepkitError
from stepkit.store.commits import CHECKPOINTS
from stepkit.store.lock import LOCK
from stepkit.store.places.file_systems import StoreError
from stepkit.store.places.place import Place, place_of

FORMAT = 4
METADATA = "run.json"
SWEEP_FILE = "sweep.json"  # Beside the runs of a sweep.


def is_run(path: Place) -> bool:
    """Other tools write a run.json too, and ours may be damaged."""
    metadata = path / METADATA
    return metadata.is_file() and ((path / LOCK).is_file() or b'"stepkit"' in metadata.read_bytes())


def run_holding(checkpoint: Place) -> Place:
    """The path as it was given comes first, since `checkpoints` or the checkpoint may be a link to another disk."""
    if not isinstance(checkpoint, Path):  # Keys may not reach above a checkpoint that stands alone.
        return checkpoint.parent.parent if checkpoint.parent.name == CHECKPOINTS else checkpoint
    as_given = Path(os.path.abspath(checkpoint)).parent.parent  # noqa: PTH100
    return as_given if is_run(as_given) else checkpoint.resolve().parent.parent


def read_metadata(path: Place) -> dict[str, Any]:
    try:
        metadata = json.loads((path / METADATA).read_bytes())
        check_format(metadata["format"], path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StepkitError(
            f"{path / METADATA} cannot be read ({error}). Put a copy of it back, or start a new run from its weights "
            f"with --init-from {path / 'checkpoints'} and another --run-dir."
        ) from None
    return metadata


def as_stored(metadata: dict[str, Any]) -> bytes:
    return json.dumps(metadata, indent=2, allow_nan=False).encode() + b"\n"


def glance_at_metadata(path: str | os.PathLike[str] | None) -> dict[str, Any]:
    return {} if path is None else glance_at(place_of(path))


def glance_at(run: Place) -> dict[str, Any]:
    """Without the lease, and empty if they cannot be read. A store that does not answer is still an error."""
    try:
        return read_metadata(run)
    except StoreError:
        raise
    except StepkitError:
        return {}


def check_format(version: int, path: Place) -> None:
    if version > FORMAT:
        raise StepkitError(
            f"{path} has format {version}, from a later stepkit; this one reads up to format {FORMAT}. Upgrade stepkit."
        )
