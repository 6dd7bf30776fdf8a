"""Writes predictions in the format that the file's suffix names."""

import csv
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stepkit.base.errors import StepkitError, listing

Named = dict[str, np.ndarray]
Writer = Callable[[Path, Named, list[str]], None]


def writer_for(suffix: str) -> Writer:
    """The writer takes a path, the arrays, and the name of each row's input file if there are such."""
    writers = {".npz": _write_npz, ".zip": _write_npz, "": _write_npz, ".npy": _write_npy, ".csv": _write_csv}
    if (writer := writers.get(suffix.lower())) is None:
        raise StepkitError(
            f"Predictions cannot be written as {suffix}. End --out with .npz, .npy or .csv, or for a folder with /."
        )
    return writer


def by_name(outputs: Any, name: str = "") -> Named:
    """Flat, with strings as such, so that reading them needs no pickle."""
    outputs = outputs._asdict() if hasattr(outputs, "_asdict") else outputs
    if not isinstance(outputs, Mapping | list | tuple):
        return {name or "predictions": np.char.decode(outputs.astype(bytes)) if outputs.dtype == object else outputs}
    items = outputs.items() if isinstance(outputs, Mapping) else enumerate(outputs)
    return {path: each for key, item in items for path, each in by_name(item, f"{name}.{key}".lstrip(".")).items()}


def _write_npz(path: Path, arrays: Named, files: list[str]) -> None:
    with zipfile.ZipFile(path, "w") as archive:  # np.savez cannot take the name 'file'.
        for key, array in _with_files(arrays, files).items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _write_npy(path: Path, arrays: Named, files: list[str]) -> None:
    if len(arrays) != 1:
        raise StepkitError(f"An .npy file holds one array, and predict returns {listing(arrays)}. End --out with .npz.")
    with path.open("wb") as file:
        np.save(file, next(iter(arrays.values())), allow_pickle=False)


def _write_csv(path: Path, arrays: Named, files: list[str]) -> None:
    columns: list[tuple[str, np.ndarray]] = []
    for key, array in _with_files(arrays, files).items():
        if array.ndim > 2:
            raise StepkitError(f"'{key}' has shape {list(array.shape)}, which fits no table. End --out with .npz.")
        columns += [(key, array)] if array.ndim == 1 else [(f"{key}.{at}", each) for at, each in enumerate(array.T)]
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        table = csv.writer(file)
        table.writerow(title for title, _ in columns)
        table.writerows(zip(*(map(str, values) for _, values in columns), strict=True))


def _with_files(arrays: Named, files: list[str]) -> Named:
    if not files or "files" in arrays:
        return arrays
    return {**arrays, "files": np.array(files[: len(next(iter(arrays.values())))])}
