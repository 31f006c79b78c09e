"""Sparing a CPU's network most of its page faults."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # as in glibc's malloc.h


def tune_allocator() -> None:
    """For the whole process. PyTorch reads its setting as it starts, so call this before that."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages
    if platform.libc_ver()[0] == "glibc":
        # Freed blocks of up to 32 MB are kept for the next layer, not handed back to the system.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**29)
