"""Settings of glibc's allocator, from which TensorFlow takes every tensor on a CPU. Elsewhere they do nothing."""

import ctypes
import os

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_KEPT_BY_ANY_THREAD = 2**25  # Only the main thread keeps blocks far over this, and old versions of glibc none.
_KEPT = 2**28  # XLA takes the memory of a whole call as one block.


def reuse_freed_memory(pieces: int) -> None:
    """Each step frees what the next needs again. Left alone, glibc hands pages back only to fault them in again.

    Each thread keeps its own, so a tensor that is too large to keep is also too large in `pieces` micro-batches.
    One heap for all threads would keep less, but makes small steps a fifth slower.
    """
    if not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        _call("mallopt", _TRIM_THRESHOLD, 2**30)
        _call("mallopt", _MMAP_THRESHOLD, _KEPT_BY_ANY_THREAD // pieces)
        if pieces == 1:
            _call("mallopt", _MMAP_THRESHOLD, _KEPT)


def release_freed_memory() -> None:
    """One large block, such as XLA's, would come on top of the small ones that are kept."""
    _call("malloc_trim", 0)


def _call(name: str, *arguments: int) -> None:
    getattr(ctypes.CDLL(None), name, lambda *_: None)(*arguments)
