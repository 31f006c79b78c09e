"""Compiling the `.cu` files beside this one with cupy, and launching their kernels."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from utils.messages import first_line, log

# A fused multiply-add rounds otherwise than the CPU does, which would move a bin or an overlap.
COMPILE_OPTIONS = ("--std=c++17", "--fmad=false")
SOURCES = ("nms.cu", "roi.cu")

Argument = Tensor | int | float


def read_source(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


@cache
def _modules(device: int) -> dict[str, Any]:
    """Each source, compiled for one GPU. Empty where cupy cannot do that."""
    try:
        import cupy

        modules = {s: cupy.RawModule(code=read_source(s), options=COMPILE_OPTIONS) for s in SOURCES}
        with cupy.cuda.Device(device):
            for module in modules.values():
                module.compile()
    except Exception as error:  # absent, or built for another CUDA than PyTorch's
        log.warning(
            f"Slower stand-ins, such as torchvision.ops, replace the kernels: cupy is not usable "
            f"({first_line(error)}). Install the cupy build for CUDA {torch.version.cuda}."
        )
        return {}
    return modules


def has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and bool(_modules(device.index))


def kernel_arguments(arguments: Sequence[Argument]) -> tuple[np.generic, ...]:
    """As C sees them: pointer, int or float. cupy does not check them against the signature."""
    return tuple(
        np.uint64(value.data_ptr())
        if isinstance(value, Tensor)
        else (np.int32(value) if isinstance(value, int) else np.float32(value))
        for value in arguments
    )


@cache
def _kernel(device: int, source: str, name: str) -> Any:
    return _modules(device)[source].get_function(name)


@cache
def _cupy_stream(stream: torch.cuda.Stream) -> Any:
    import cupy

    # cupy reads this protocol, which older PyTorch streams lack.
    protocol = SimpleNamespace(__cuda_stream__=lambda: (0, stream.cuda_stream))
    return cupy.cuda.Stream.from_external(protocol)


def launch(
    source: str, name: str, grid: tuple[int, ...], threads: int, *arguments: Argument
) -> None:
    """Queue a kernel on PyTorch's current stream. PyTorch owns all the memory; nothing waits."""
    device = next(value for value in arguments if isinstance(value, Tensor)).device.index
    with torch.cuda.device(device), _cupy_stream(torch.cuda.current_stream(device)):
        _kernel(device, source, name)(grid, (threads,), kernel_arguments(arguments))
