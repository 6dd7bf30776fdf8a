"""Settings of glibc's allocator, from which TensorFlow takes every tensor on a CPU. Elsewhere they do nothing."""

import ctypes
import os

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_CORES_AN_ARENA = 4


def reuse_freed_memory(cores: int) -> None:
    """Each step frees what the next needs again. Left alone, glibc gives each thread a heap of its own, so that one
    grows while another has room, and hands pages back to the system only to fault them in again.
    """
    sizes = {_TRIM_THRESHOLD: 2**30, _MMAP_THRESHOLD: 2**25, _ARENA_MAX: max(1, cores // _CORES_AN_ARENA)}
    if not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        for setting, size in sizes.items():
            _call("mallopt", setting, size)


def release_freed_memory() -> None:
    """One large block, such as XLA's, would come on top of the small ones that are kept."""
    _call("malloc_trim", 0)


def _call(name: str, *arguments: int) -> None:
    getattr(ctypes.CDLL(None), name, lambda *_: None)(*arguments)
