"""Replaying a training step or a detection as a CUDA graph.

Either is hundreds of short kernels, and a fast GPU runs them sooner than Python can queue them.
A graph queues them all in one call. That works because they have fixed shapes and never wait
for the GPU. A replay runs no Python, so whatever a replay would miss makes the call a plain one.
"""

import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from model.ops.cuda import has_kernels
from utils.messages import log
from utils.structures import Batch

Result = TypeVar("Result")

PLAIN_CALLS = 3  # for each shape, before it is recorded: they warm up, and rare shapes never repay
MAX_GRAPHS = 128  # further shapes stay plain
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _wanted(model: Any) -> bool:
    """Unless the variable says, only for the kind of model that has been replayed on a real GPU."""
    config = model.config
    tried = config.detector == "faster_rcnn" and config.roi_pooling == "max"
    tried &= config.backbone.partition(".")[0] in ("vgg16", "resnet18")
    tried &= not (config.pyramid_width or config.soft_nms or config.flip_test or config.box_voting)
    tried &= not torch.are_deterministic_algorithms_enabled()
    return os.environ.get("FRCNN_CUDA_GRAPHS", str(int(tried))) != "0"


def _fingerprint(model: nn.Module) -> list[object] | None:
    """What a recording takes for granted: the layers, their settings and their tensors' places.

    None if the model has hooks, which must run every time.
    """
    facts: list[object] = []
    for layer in model.modules():
        if any(getattr(layer, name) for name in HOOKS):
            return None
        facts.append(type(layer))
        public = (
            value for name, value in vars(layer).items() if name[0] != "_" and name != "thresholds"
        )
        for value in (*public, *layer._parameters.values(), *layer._buffers.values()):
            if isinstance(value, Tensor):
                facts.append((value.data_ptr(), value.requires_grad))
            else:
                facts.append(value if isinstance(value, Hashable) else repr(value))
    return facts


class Replayer:
    """Runs `work(batch)` for one model, from a recording wherever it can."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # for callers on several threads: replays share their buffers
        self._start_over(None)

    def _start_over(self, fingerprint: list[object] | None) -> None:
        self.fingerprint, self.recordable = fingerprint, fingerprint is not None
        self.calls: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Batch, Any]] = {}
        self.pool: Any = None

    def __call__(
        self, model: nn.Module, work: Callable[[Batch], Result], batch: Batch, *settings: Hashable
    ) -> Result:
        """`settings` are whatever else `work` depends on."""
        if not _wanted(model) or not has_kernels(batch.images.device):
            return work(batch)
        if (fingerprint := _fingerprint(model)) != self.fingerprint:
            self._start_over(fingerprint)

        key = (*(tensor.shape for tensor in batch), *settings)
        with torch.cuda.device(batch.images.device):
            if key not in self.graphs:
                if not self.recordable or len(self.graphs) == MAX_GRAPHS:
                    return work(batch)
                self.calls[key] += 1
                if self.calls[key] < PLAIN_CALLS:
                    return work(batch)
                if self.calls[key] == PLAIN_CALLS:
                    return self._rehearse(work, batch)
                self.graphs[key] = self._record(work, batch)

            graph, inputs, outputs = self.graphs[key]
            for recorded, tensor in zip(inputs, batch, strict=True):
                recorded.copy_(tensor)
            graph.replay()
            return tree_map_only(Tensor, Tensor.clone, outputs)

    def _rehearse(self, work: Callable[[Batch], Result], batch: Batch) -> Result:
        """A plain call that finds out whether changed code waits for the GPU, as `.item()` does."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = work(batch)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if waits := [w for w in caught if "called a synchronizing" in str(w.message)]:
            log.warning(f"No CUDA graphs: {waits[0].filename}:{waits[0].lineno} waits for the GPU")
            self.recordable = False
        return result

    def _record(
        self, work: Callable[[Batch], Any], batch: Batch
    ) -> tuple[torch.cuda.CUDAGraph, Batch, Any]:
        # Nothing in a graph's scratch memory outlives a call, so all the graphs share one pool.
        self.pool = self.pool or torch.cuda.graph_pool_handle()
        graph, inputs = torch.cuda.CUDAGraph(), Batch(*(tensor.clone() for tensor in batch))
        # thread_local lets the loader's thread go on pinning memory meanwhile.
        with torch.cuda.graph(graph, self.pool, _side_stream(batch.images.device), "thread_local"):
            outputs = work(inputs)
        return graph, inputs, outputs


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


# Kept beside the models and not in them, so that predicting leaves a model as it was.
_detection_replayers: WeakKeyDictionary[nn.Module, Replayer] = WeakKeyDictionary()


def detection_replayer(model: nn.Module) -> Replayer:
    return _detection_replayers.setdefault(model, Replayer())
