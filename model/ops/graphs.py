"""Replaying a training step as a CUDA graph.

A step is hundreds of short kernels, and a fast GPU runs them sooner than Python can queue them.
A graph queues them all in one call. That works because the step has fixed shapes and never
waits for the GPU.
"""

from collections.abc import Callable

import torch

from utils.structures import Batch, LossReport

MAX_GRAPHS = 64  # further shapes run unrecorded


class GraphedStep:
    """Wraps a step. Each shape of batch runs once as it is, to warm up, and is then recorded."""

    def __init__(self, step: Callable[[Batch], LossReport]) -> None:
        self.step = step
        self.seen: set[tuple[torch.Size, ...]] = set()
        self.graphs: dict[
            tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, Batch, LossReport]
        ] = {}
        # Nothing in a graph's scratch memory outlives a call, so all the graphs share one pool.
        self.pool = torch.cuda.graph_pool_handle()

    def __call__(self, batch: Batch) -> LossReport:
        with torch.cuda.device(batch.images.device):
            shapes = tuple(tensor.shape for tensor in batch)
            if shapes not in self.graphs:
                if shapes not in self.seen or len(self.graphs) == MAX_GRAPHS:
                    self.seen.add(shapes)
                    return self.step(batch)
                self.graphs[shapes] = self._record(batch)

            graph, inputs, report = self.graphs[shapes]
            for recorded, tensor in zip(inputs, batch, strict=True):
                recorded.copy_(tensor)
            graph.replay()
            return LossReport(*({k: v.clone() for k, v in part.items()} for part in report))

    def _record(self, batch: Batch) -> tuple[torch.cuda.CUDAGraph, Batch, LossReport]:
        graph, inputs = torch.cuda.CUDAGraph(), Batch(*(tensor.clone() for tensor in batch))
        # thread_local lets the loader's thread go on pinning memory meanwhile.
        with torch.cuda.graph(graph, self.pool, capture_error_mode="thread_local"):
            report = self.step(inputs)
        return graph, inputs, report
