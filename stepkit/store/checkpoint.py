"""One checkpoint: TensorFlow's tensor files, and a manifest that says what each tensor is."""

import glob
import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from stepkit.step.state.inventory import Key, Owner
from stepkit.step.state.outside_state import Tables
from stepkit.store import python_values
from stepkit.store.commits import FILES, MANIFEST
from stepkit.store.files import flush_to_disk
from stepkit.store.layouts import Layout
from stepkit.store.metadata import FORMAT, check_format

_PREFIX = "state"


class Damaged(Exception):
    """A checkpoint cannot be read. The message says what is wrong with it."""


@dataclass(frozen=True)
class Checkpoint:
    progress: dict[str, Any]  # The driver's counters, as JSON.
    owners: set[Owner]
    values: dict[Key, list[tf.Tensor]]  # One tensor, or one a replica where they differ.
    tables: Tables
    optimizers: dict[Owner, Layout]
    state: dict[str, Any] = field(default_factory=dict)  # What each `get_state` returned, by name.


def write_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    tensors: dict[str, tf.Tensor] = {}
    names: dict[int, str] = {}  # A shared variable is stored once.

    def entry(key: Key, parts: list[tf.Tensor]) -> dict[str, Any]:
        for part in parts:
            tensors[names.setdefault(id(part), f"{len(names)}:{key}")] = part
        return {
            "kind": key.owner.kind,
            "owner": key.owner.name,
            "path": key.path,
            "shape": parts[0].shape.as_list(),
            "dtype": parts[0].dtype.name,
            "tensors": [names[id(part)] for part in parts],
        }

    arrays: list[np.ndarray] = []
    state = {name: python_values.encode(value, arrays) for name, value in checkpoint.state.items()}
    with tf.device("CPU:0"):
        of_state = {f"state:{index}": _as_tensor(array) for index, array in enumerate(arrays)}
        manifest = {
            "format": FORMAT,
            "progress": checkpoint.progress,
            "owners": sorted(checkpoint.owners),
            "optimizers": {owner.name: layout for owner, layout in checkpoint.optimizers.items()},
            "variables": [entry(key, parts) for key, parts in checkpoint.values.items()],
            "tables": [entry(key, [_as_tensor(table)]) for key, table in checkpoint.tables.items()],
            "state": state,
            "arrays": {name: tensor.dtype.name for name, tensor in of_state.items()},
        }
        tensors |= of_state
        tensors["format"] = tf.constant(FORMAT)  # TensorFlow refuses to write no tensor at all.
        tf.raw_ops.SaveV2(
            prefix=str(folder / _PREFIX),
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=list(tensors.values()),
        )
    (folder / MANIFEST).write_text(json.dumps({**manifest, "sha256": _digest(manifest)}), encoding="ascii")
    for path in (*(folder / name for name in FILES), folder):
        flush_to_disk(path)


def read_checkpoint(folder: Path) -> Checkpoint:
    """Reads every byte, and raises `Damaged` unless all are as they were written."""
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise Damaged(f"{missing[0]} is missing")
    manifest = read_manifest(folder)
    entries = manifest["variables"] + manifest["tables"]
    of_state = manifest.get("arrays", {})
    tensors = _read_tensors(folder, {name: each["dtype"] for each in entries for name in each["tensors"]} | of_state)
    arrays = [np.asarray(tensors[name].numpy(), tensors[name].dtype.as_numpy_dtype) for name in of_state]

    def keyed(section: str) -> Iterator[tuple[Key, list[tf.Tensor]]]:
        for each in manifest[section]:
            yield (
                Key(Owner(each["kind"], each["owner"]), each["path"]),
                [tensors[name] for name in each["tensors"]],
            )

    return Checkpoint(
        progress=manifest["progress"],
        owners={Owner(*owner) for owner in manifest["owners"]},
        values=dict(keyed("variables")),
        tables={key: table.numpy() for key, (table,) in keyed("tables")},
        optimizers={Owner("optimizers", name): layout for name, layout in manifest["optimizers"].items()},
        state={name: python_values.decode(node, arrays) for name, node in manifest.get("state", {}).items()},
    )


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        check_format(manifest["format"], folder)
        is_intact = manifest.pop("sha256") == _digest(manifest)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        is_intact = False
    if not is_intact:
        raise Damaged(f"{MANIFEST} is not as it was written")
    return manifest


def _read_tensors(folder: Path, dtypes: dict[str, str]) -> dict[str, tf.Tensor]:
    dtypes = {**dtypes, "format": "int32"}
    try:
        with _without_wildcards(folder) as plain, tf.device("CPU:0"):
            tensors = tf.raw_ops.RestoreV2(
                prefix=str(plain / _PREFIX),
                tensor_names=list(dtypes),
                shape_and_slices=[""] * len(dtypes),
                dtypes=list(map(tf.as_dtype, dtypes.values())),
            )
    except (tf.errors.PermissionDeniedError, tf.errors.ResourceExhaustedError):
        raise  # These say nothing about the files.
    except (tf.errors.OpError, IndexError, UnicodeDecodeError) as error:
        raise Damaged("its tensor files are cut short or altered") from error
    return dict(zip(dtypes, tensors, strict=True))


@contextmanager
def _without_wildcards(folder: Path) -> Iterator[Path]:
    """TensorFlow reads a checkpoint's path as a pattern, and so finds nothing in `runs/lr[1]`."""
    if not glob.has_magic(str(folder)) and "\\" not in str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "checkpoint")
        link.symlink_to(folder.resolve())
        yield link


def _as_tensor(array: np.ndarray) -> tf.Tensor:
    return tf.constant(array, tf.string if array.dtype == object else None)


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
