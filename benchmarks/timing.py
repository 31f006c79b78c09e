"""Timing contenders in turns, so that a machine's drift affects them alike."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

Contenders = Mapping[str, Callable[[], object]]


def describe(device: torch.device) -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{name[1] if name else platform.processor()} ({torch.backends.cpu.get_cpu_capability()})"
    gpu = f"{torch.cuda.get_device_name(device)}, " if device.type == "cuda" else ""
    return f"{gpu}{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def _seconds(work: Callable[[], object], calls: int, device: torch.device) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / calls


def compare(title: str, contenders: Contenders, device: torch.device, rounds: int) -> None:
    """Print each one's median time, and its ratio to the first one's."""
    calls = 20 if device.type == "cuda" else 1
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            # As in a loop, each is timed straight after itself, with its own memory at hand.
            _, seconds = (_seconds(work, calls, device) for _ in range(2))
            times[name].append(seconds)

    medians = {name: statistics.median(values) for name, values in times.items()}
    ours = next(iter(medians.values()))
    print(title)
    for name, seconds in medians.items():
        print(f"  {name:<36}{seconds * 1000:10.3f} ms{seconds / ours:7.2f}x", flush=True)
