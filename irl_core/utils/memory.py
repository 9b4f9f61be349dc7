"""Limit the freed memory that the C library retains."""

import ctypes
import os
import sys
from collections.abc import Callable

# Parameters of glibc's `mallopt`, with the values that `configure_allocator` sets.
_ALLOCATOR_SETTINGS = {
    -8: 1,  # M_ARENA_MAX
    -3: 4 << 20,  # M_MMAP_THRESHOLD; NumPy requests huge pages from this size on
    -1: 32 << 20,  # M_TRIM_THRESHOLD
}


def configure_allocator() -> None:
    """Make glibc use one heap for all threads, and unmap large arrays when they are freed.

    This lowers the peak memory of training. It affects the whole process, so only commands call
    it. With another C library, or if the environment tunes glibc's allocator, do nothing.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if not is_tuned and (set_option := _find_glibc_function("mallopt")):
        for parameter, value in _ALLOCATOR_SETTINGS.items():
            set_option(parameter, value)


def release_free_memory() -> None:
    """Trim glibc's heaps. With another C library, do nothing.

    glibc keeps a heap for each concurrent thread, and retains freed blocks of up to 32 MB in each.
    After a threaded step with large temporary arrays, that can double the resident memory.
    """
    if trim_heaps := _find_glibc_function("malloc_trim"):
        trim_heaps(ctypes.c_size_t(0))


def _find_glibc_function(name: str) -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
