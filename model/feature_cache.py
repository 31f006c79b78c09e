"""Computing a frozen backbone's maps once for each picture and view, on a CPU.

A GPU computes them sooner than it could read them, and does not use this.
"""

import hashlib
import mmap
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor, nn

from utils.messages import first_line, log
from utils.structures import MIN_CANVAS, Batch

SPARE_BYTES = 2**30  # of the disk, for checkpoints and for everyone else

Compute = Callable[[Batch], list[Tensor]]


class FeatureCache:
    """Gives the same maps with a file or without: each picture's own, rounded to half precision."""

    def __init__(self, extractor: nn.Module) -> None:
        self.extractor = extractor
        self.built_frozen = not any(parameter.requires_grad for parameter in extractor.parameters())
        self.store: _Store | None = None

    @property
    def applies(self) -> bool:
        parameters = self.extractor.parameters()
        return self.built_frozen and all(p.is_cpu and not p.requires_grad for p in parameters)

    @contextmanager
    def kept_in(self, folder: Path, views: int) -> Iterator[None]:
        """Remember maps in a file that has no name, and so goes however the process ends.

        `views` is about how many distinct pictures there will be.
        """
        if not self.applies:
            yield
            return
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            self.store = _Store(file, folder, views)
            try:
                yield
            finally:
                self.store = None

    def __call__(self, compute: Compute, batch: Batch) -> list[Tensor]:
        if not self.applies:
            return compute(batch)
        if torch.jit.is_tracing():
            return [x.half().float() for x in compute(batch)]
        pictures = [self._maps(compute, _alone(batch, i)) for i in range(len(batch.images))]
        return [_stack(level) for level in zip(*pictures, strict=True)]

    def _maps(self, compute: Compute, picture: Batch) -> list[np.ndarray]:
        """Each as `[H, W, C]`."""
        key = self._key(picture) if self.store else None
        if self.store and key in self.store.places:
            return self.store.read(key)
        maps = [x[0].permute(1, 2, 0).half().contiguous().numpy() for x in compute(picture)]
        if self.store:
            self.store.write(key, maps)
        return maps

    def _key(self, picture: Batch) -> object:
        """All that the maps depend on, so that none is ever stale."""
        pixels = picture.images.permute(0, 2, 3, 1).contiguous().numpy()
        dtype = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        edits = sum(parameter._version for parameter in self.extractor.parameters())
        return hashlib.sha256(pixels.data).digest(), *picture.sizes[0].tolist(), dtype, edits


def _alone(batch: Batch, i: int) -> Batch:
    """Without the padding, which a transformer would attend to."""
    picture = Batch(*(tensor[i : i + 1] for tensor in batch))
    height, width = picture.sizes[0].clamp(min=MIN_CANVAS).int().tolist()
    return picture._replace(images=picture.images[:, :, :height, :width])


def _stack(maps: Sequence[np.ndarray]) -> Tensor:
    stacked = torch.zeros(len(maps), *(max(x.shape[axis] for x in maps) for axis in range(3)))
    for canvas, x in zip(stacked, maps, strict=True):
        canvas[: x.shape[0], : x.shape[1]] = torch.from_numpy(x)
    return stacked.permute(0, 3, 1, 2)


class _Store:
    """Written as a file, where a full disk is an error and no crash, and read as mapped memory."""

    def __init__(self, file: IO[bytes], folder: Path, views: int) -> None:
        self.file, self.folder, self.views = file, folder, views
        self.places: dict[object, tuple[int, list[tuple[int, ...]]]] = {}
        self.full = False

    def write(self, key: object, maps: Sequence[np.ndarray]) -> None:
        if self.full:
            return
        size, room = sum(x.nbytes for x in maps), shutil.disk_usage(self.folder).free - SPARE_BYTES
        needed = size if self.places else size * self.views
        if needed > room:
            return self._stop(f"{self.folder} has no room for {size * self.views / 1e9:.1f} GB")
        if not self.places:
            log.info(f"Keeping about {needed / 1e9:.1f} GB of features on disk until the run ends")

        start = -(-self.file.tell() // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        try:
            self.file.seek(start)
            if sum(self.file.write(x.data) for x in maps) < size:
                return self._stop("the disk is full")
        except OSError as error:
            return self._stop(first_line(error))
        self.places[key] = start, [x.shape for x in maps]

    def _stop(self, cause: str) -> None:
        self.full = True
        log.warning(f"Features will be computed anew each epoch, which is much slower: {cause}")

    def read(self, key: object) -> list[np.ndarray]:
        # One entry is mapped at a time, so the process's memory does not grow with the file.
        start, shapes = self.places[key]
        ends = np.cumsum([np.prod(shape) for shape in shapes])
        access = mmap.ACCESS_COPY
        entry = mmap.mmap(self.file.fileno(), 2 * int(ends[-1]), access=access, offset=start)
        parts = np.split(np.frombuffer(entry, np.float16), ends[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
