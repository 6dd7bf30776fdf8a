"""Settings of glibc's allocator, from which TensorFlow takes every tensor on a CPU. Elsewhere they do nothing."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

_C = ctypes.CDLL(None)
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_LARGEST_TENSOR, _LARGEST_BLOCK, _USUAL_PAD = 2**25, 2**26, 2**17
_largest_kept: int | None = None  # None while glibc is left alone. It has no way to read a setting back.


def reuse_freed_memory(pieces: int) -> None:
    """Each step frees what the next needs again. Left alone, glibc hands pages back only to fault them in again.

    Each thread keeps its own, so a tensor that is too large to keep is also too large in `pieces` micro-batches.
    One heap for all threads would keep less, but makes small steps a fifth slower.
    """
    global _largest_kept
    if not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        _largest_kept = _LARGEST_TENSOR // pieces
        _call("mallopt", _TRIM_THRESHOLD, 2**30)
        _call("mallopt", _MMAP_THRESHOLD, _largest_kept)


@contextmanager
def keeping_large_blocks() -> Iterator[None]:
    """Around a call in which one thread runs XLA, which takes all its memory as one block.

    Without the pad, any thread but the first would hand that block's heap back after each step.
    """
    if _largest_kept:
        _call("mallopt", _MMAP_THRESHOLD, _LARGEST_BLOCK)
        _call("mallopt", _TOP_PAD, _LARGEST_BLOCK)
    try:
        yield
    finally:
        if _largest_kept:
            _call("mallopt", _MMAP_THRESHOLD, _largest_kept)
            _call("mallopt", _TOP_PAD, _USUAL_PAD)


def release_freed_memory() -> None:
    """One large block, such as XLA's, would come on top of the small ones that are kept."""
    _call("malloc_trim", 0)


def _call(name: str, *arguments: int) -> None:
    getattr(_C, name, lambda *_: None)(*arguments)
