"""Choosing the device and the number format."""

import os
import re

import torch

from utils.messages import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if not match:
        raise UserError(f"--device takes auto, cpu, cuda or cuda:N, not {name!r}")
    index = int(match[1] or os.environ.get("LOCAL_RANK", 0))  # torchrun numbers its processes
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        found = f"only {count} CUDA GPU(s)" if count else "no CUDA GPU"
        name = name if not count else f"cuda:{index}"
        raise UserError(f"--device={name}, but PyTorch finds {found}; try --device=auto")
    return torch.device("cuda", index)


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision in DTYPES:
        return DTYPES[precision]
    if precision != "auto":
        raise UserError(f"precision is auto, fp32, bf16 or fp16, not {precision!r}")
    # PyTorch's public checks also say yes where bf16 is only emulated, and slower than fp32.
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Run convolutions and linear layers in `dtype`. Box geometry uses neither, and stays fp32."""
    enabled = dtype != torch.float32
    # The cache of cast weights cannot be recorded in a CUDA graph.
    return torch.autocast(device.type, dtype if enabled else None, enabled, cache_enabled=False)


def make_deterministic() -> None:
    """For the whole process, before a GPU is first used."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def pick_workers(asked: int | None, device: torch.device) -> int:
    """Loader processes. On a CPU they would only take cores from the network."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    cores = max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
    if asked is not None:
        return min(asked, cores)
    return min(cores, 8) if device.type == "cuda" else 0
