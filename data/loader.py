"""Training batches. Order and augmentation depend on the seed alone, not on the workers."""

import math
import random
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from config import ModelConfig, Recipe
from data.index import Index
from data.transforms import Transform
from utils.images import ImageFile
from utils.preprocess import to_tensor
from utils.structures import IGNORE, Sample, make_batch

# A GPU records its work for each shape, so it gets few. A CPU would only pay for padding.
GPU_CANVAS_MULTIPLE = 32


class Draw(NamedTuple):
    """All that a worker needs for one sample, so that no worker holds the index."""

    image: ImageFile
    boxes: np.ndarray
    labels: np.ndarray
    seed: int


class TrainingSamples(Dataset):
    def __init__(self, transform: Transform) -> None:
        self.transform = transform

    def __getitem__(self, draw: Draw) -> Sample:
        example = (to_tensor(draw.image), torch.tensor(draw.boxes), torch.tensor(draw.labels))
        return self.transform(example, random.Random(draw.seed))


class AspectBatches:
    """Shuffled batches of pictures of like shape, which need little padding."""

    def __init__(self, index: Index, recipe: Recipe) -> None:
        self.index, self.recipe, self.epoch = index, recipe, 0
        self.shapes = np.round(2 * np.log2(index.sizes[:, 1] / index.sizes[:, 0]))
        # Such an object, if it were simply left out, would be learnt as background.
        ignored = index.crowd if recipe.use_difficult else index.difficult
        self.labels = np.where(ignored, IGNORE, index.labels)

    def __len__(self) -> int:
        return math.ceil(len(self.index) / self.recipe.batch_size)

    def __iter__(self) -> Iterator[list[Draw]]:
        rng = np.random.default_rng([self.recipe.seed, self.epoch])
        self.epoch += 1
        order = np.lexsort((rng.random(len(self.shapes)), self.shapes))
        seeds, size = rng.integers(2**62, size=len(order)), self.recipe.batch_size
        for start in rng.permutation(len(self)) * size:
            yield [
                self._draw(int(order[i]), int(seeds[i]))
                for i in range(len(order))[start : start + size]
            ]

    def _draw(self, picture: int, seed: int) -> Draw:
        rows = self.index.rows(picture)
        return Draw(self.index.file(picture), self.index.boxes[rows], self.labels[rows], seed)


def training_loader(
    index: Index, config: ModelConfig, recipe: Recipe, device: torch.device, workers: int
) -> DataLoader:
    flips = {"x_flip": recipe.augment != "none", "y_flip": recipe.augment == "flip-both"}
    transform = Transform(config.min_size, config.max_size, **flips)
    on_gpu = device.type == "cuda"
    return DataLoader(
        TrainingSamples(transform),
        batch_sampler=AspectBatches(index, recipe),
        collate_fn=partial(make_batch, multiple=GPU_CANVAS_MULTIPLE if on_gpu else 1),
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=on_gpu,
        generator=torch.Generator(),  # else it draws from the generator that samples the anchors
    )
