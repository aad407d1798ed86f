"""This module tunes the C library's allocator, for a process that this package owns."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # These come from glibc's malloc.h.


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. It must be called before JAX starts its threads.

    On a CPU, XLA allocates its scratch memory anew for every call. By default glibc maps each such block and unmaps it
    again, so every page of it faults each time. Only the main arena can hold large blocks, hence the single arena.
    Blocks of a gigabyte or more are still mapped. Once free, they would be split by smaller ones, and the heap grow.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_ARENA_MAX, 1), (_MMAP_THRESHOLD, 2**30), (_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)
