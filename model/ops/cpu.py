"""Whether the CPU kernels can run. numba is slow to import, so only a yes imports it."""

import os
import platform
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

AVX512 = torch.cpu._is_avx512_supported()
LANES = 32 if AVX512 else 16  # channels that a kernel takes at once: two registers


@cache
def _started_in() -> int | None:
    wide = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (wide and platform.system() == "Linux" and find_spec("numba")):
        return None
    from model.ops.simd import share_threads

    return os.getpid() if share_threads() else None


def available() -> bool:
    return _started_in() == os.getpid()  # OpenMP's threads do not survive a fork


def has_kernels(x: Tensor) -> bool:
    """For `[B, C, H, W]` maps."""
    plain = x.is_cpu and x.dtype == torch.float32 and not torch.jit.is_tracing()
    return plain and x.shape[1] % LANES == 0 and available()


def channels_last(x: Tensor) -> Tensor:
    """`[B, C, H, W]` as the kernels take it: `[B, H, W, C]`, contiguous."""
    return x.permute(0, 2, 3, 1).contiguous()
