"""Training batches. Order and augmentation depend on the seed alone, not on the workers."""

import math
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


class Labelled(NamedTuple):
    image: ImageFile
    boxes: np.ndarray
    labels: np.ndarray


class Draw(NamedTuple):
    """All that a worker needs for one sample, so that no worker holds the index."""

    pictures: list[Labelled]  # the sample's own, and any that are mixed into it
    seed: int


class TrainingSamples(Dataset):
    def __init__(self, transform: Transform) -> None:
        self.transform = transform

    def __getitem__(self, draw: Draw) -> Sample:
        examples = [
            (to_tensor(image), torch.tensor(boxes), torch.tensor(labels))
            for image, boxes, labels in draw.pictures
        ]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(draw.seed)
            return self.transform(*examples)


class AspectBatches:
    """Shuffled batches of pictures of like shape, which need little padding."""

    def __init__(self, index: Index, recipe: Recipe, transform: Transform) -> None:
        self.index, self.recipe, self.partners, self.epoch = index, recipe, transform.partners, 0
        aspects = index.sizes[:, 1] / index.sizes[:, 0]
        self.shapes = np.round(2 * np.log2(aspects)) * (transform.resize == "keep")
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
        others = np.random.default_rng(seed).integers(len(self.index), size=self.partners)
        return Draw([self._labelled(i) for i in (picture, *others.tolist())], seed)

    def _labelled(self, picture: int) -> Labelled:
        rows = self.index.rows(picture)
        return Labelled(self.index.file(picture), self.index.boxes[rows], self.labels[rows])


def training_transform(config: ModelConfig, recipe: Recipe) -> Transform:
    return Transform(config.min_size, config.max_size, config.resize, recipe.augment)


def training_loader(
    index: Index, transform: Transform, recipe: Recipe, device: torch.device, workers: int
) -> DataLoader:
    on_gpu = device.type == "cuda"
    return DataLoader(
        TrainingSamples(transform),
        batch_sampler=AspectBatches(index, recipe, transform),
        collate_fn=partial(make_batch, multiple=GPU_CANVAS_MULTIPLE if on_gpu else 1),
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=on_gpu,
        generator=torch.Generator(),  # else it draws from the generator that samples the anchors
    )
