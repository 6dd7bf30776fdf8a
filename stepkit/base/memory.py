"""Hands freed memory back to the system."""

import ctypes


def release_freed_memory() -> None:
    """glibc keeps small blocks for later, and one large block, such as XLA's, would come on top of them."""
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)
