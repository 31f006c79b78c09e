"""A stand-in for `cuda.launch` that runs the same `.cu` source and arguments on the CPU."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

from model.ops import cuda

KERNELS = {
    "nms.cu": ["nms_masks", "nms_scan"],
    "roi.cu": [
        f"{kernel}_{dtype}"
        for kernel in ("roi_pool", "roi_unpool", "roi_align", "roi_unalign")
        for dtype in ("float32", "float16", "bfloat16")
    ],
}


def build_launcher(folder):
    code = "".join(map(cuda.read_source, cuda.SOURCES))
    code += "".join(f"HOST_ENTRY({name})\n" for names in KERNELS.values() for name in names)
    shim, output = Path(__file__).with_suffix(".h"), folder / "kernels.so"
    options = ["-std=c++17", "-O1", "-ffp-contract=off", "-shared", "-fPIC", "-include", shim]
    subprocess.run(
        ["g++", *options, "-x", "c++", "-", "-o", output], input=code.encode(), check=True
    )
    library = ctypes.CDLL(str(output))

    def launch(source, name, grid, threads, *arguments):
        assert name in KERNELS[source]
        assert min(grid) >= 1
        assert max(grid[1:], default=1) <= 65535
        assert 1 <= threads <= 1024
        values = [np.array(value) for value in cuda.kernel_arguments(arguments)]
        entry = getattr(library, f"host_{name}")
        entry.restype = ctypes.c_bool
        fits_signature = entry(
            (ctypes.c_uint * 4)(*(*grid, 1, 1)[:3], threads),
            (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values)),
            "".join(value.dtype.kind for value in values).encode(),
        )
        assert fits_signature

    return launch
