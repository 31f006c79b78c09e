"""Timings beside torchvision. Run them as modules: `python -m benchmarks.detector`."""

from utils.allocator import tune_allocator

tune_allocator()  # as the commands do, before PyTorch starts; it serves the peers alike
