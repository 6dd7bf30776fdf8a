"""Reads `.npy`, `.npz` and idx files. Sizes are checked before anything is allocated, and nothing is unpickled."""

import gzip
import lzma
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np
from numpy.lib import format as npy

from stepkit.base.errors import StepkitError

FORM = "Save them as np.savez(path, images=..., labels=...), with images as [count, height, width, channels]."

_SMALL_BYTES = 2**30  # Up to this size, a file may inflate by any factor.
_INFLATION_LIMIT = 200
_PICKLE = "it is damaged, or holds Python objects, which are never unpickled"
_BAD_STREAM = (OSError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, RuntimeError)
_BAD_HEADER = (ValueError, TypeError, IndexError, OverflowError, MemoryError, SyntaxError, tokenize.TokenError)


class Npz:
    """The shapes of an archive's arrays, each of which is read only if asked for. Other members are passed over."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _explained(path), zipfile.ZipFile(path) as archive:
            members = [each for each in archive.infolist() if _is_array(PurePosixPath(each.filename))]
            _check_inflated_size(path, sum(each.file_size for each in members))
            self.shapes: dict[str, tuple[int, ...]] = {}
            for member in members:
                with archive.open(member) as file:
                    self.shapes[member.filename.removesuffix(".npy")] = _checked_shape(file, member.file_size)

    def read(self, key: str) -> np.ndarray:
        with _explained(self.path), zipfile.ZipFile(self.path) as archive, archive.open(f"{key}.npy") as file:
            return npy.read_array(file, allow_pickle=False)


def open_arrays(path: Path) -> np.ndarray | Npz:
    """By its content, as `np.load` goes. A single array is memory-mapped."""
    with _explained(path), path.open("rb") as file:
        start = file.read(len(npy.MAGIC_PREFIX))
        if start.startswith(b"PK"):
            return Npz(path)
        if start != npy.MAGIC_PREFIX:
            raise ValueError(_PICKLE)
        file.seek(0)
        _checked_shape(file, path.stat().st_size)
        return np.load(path, mmap_mode="r", allow_pickle=False)


def read_idx(path: Path) -> np.ndarray:
    try:
        with gzip.open(path) as file:
            rank = file.read(4)[3]
            shape = np.frombuffer(file.read(4 * rank), ">u4", count=rank).tolist()
            _check_inflated_size(path, size := math.prod(shape))
            content = file.read(size + 1)
        if len(content) != size:
            raise ValueError(f"its header claims {_in_words(size)}, which is not what it holds")
        return np.frombuffer(content, np.uint8).reshape(shape)
    except _BAD_STREAM + _BAD_HEADER as error:
        raise StepkitError(f"{path} cannot be read: {error}. Fetch it again.") from None


def _is_array(member: PurePosixPath) -> bool:
    return member.suffix == ".npy" and not member.name.startswith("._")  # macOS adds such a twin to each file.


def _checked_shape(file: IO[bytes], file_size: int) -> tuple[int, ...]:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    claimed = math.prod(shape) * max(1, dtype.itemsize)
    if not dtype.hasobject and not 0 <= claimed <= file_size:
        raise ValueError(f"a header claims the shape {str(list(shape))[:60]}, but only {_in_words(file_size)} follow")
    return shape


def _check_inflated_size(path: Path, size: int) -> None:
    stored, memory = path.stat().st_size, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > memory:
        limit = f"this machine's {_in_words(memory)} of memory"
    elif size > max(_SMALL_BYTES, _INFLATION_LIMIT * stored):
        limit = f"{_INFLATION_LIMIT} times its own {_in_words(stored)}, the limit"
    else:
        return
    raise StepkitError(
        f"{path} claims to hold {_in_words(size)}, more than {limit}. If it is not damaged, save the images as a "
        "folder or an .npy file, which are not read whole."
    )


def _in_words(size: int) -> str:
    if size >= 10**18:
        return "over 1,000,000,000 GB"
    return f"{size / 1e9:,.1f} GB" if size >= 10**9 else f"{size:,} bytes"


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except _BAD_STREAM + _BAD_HEADER as error:
        is_pickle = "pickle" in str(error) or "Python objects" in str(error)
        cause = _PICKLE if is_pickle else " ".join(str(error).split())[:160] or "it ends too early"
        raise StepkitError(f"{path} cannot be read as arrays of images: {cause}. {FORM}") from None
