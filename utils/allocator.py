"""Sparing a CPU's network most of its page faults."""

import ctypes
import os
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # as in glibc's malloc.h
LARGEST_KEPT = 2**25  # bytes; glibc allows no more


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def tune_allocator() -> None:
    """For the whole process. PyTorch reads its setting as it starts, so call this before that."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages
    if libc := _glibc():
        # Freed blocks are kept for the next layer, not handed back to the system.
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT)
        libc.mallopt(M_TRIM_THRESHOLD, 2**29)


def make_room(size: int) -> None:
    """A larger block than is ever kept comes on top of the kept ones, so hand those back first."""
    if size > LARGEST_KEPT and (libc := _glibc()):
        libc.malloc_trim(0)
