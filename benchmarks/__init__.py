"""Timings beside torchvision. Run them as modules: `python -m benchmarks.detector`."""
