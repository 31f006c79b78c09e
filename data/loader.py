"""Training batches. Order and augmentation depend on the seed alone, not on the workers."""

import math
import random
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from config import ModelConfig, Recipe
from data.dataset import BboxDataset
from data.index import Index
from data.transforms import Transform
from utils.structures import IGNORE, Sample, make_batch

Draw = tuple[int, int]  # a picture, and the seed of its augmentation

# A GPU tunes and records its work for each shape, so it gets few. A CPU would only pay for padding.
GPU_CANVAS_MULTIPLE = 32


class TrainingSamples(Dataset):
    def __init__(self, index: Index, transform: Transform, use_difficult: bool) -> None:
        self.dataset = BboxDataset(index, use_difficult=True, return_difficult=True)
        self.transform, self.use_difficult = transform, use_difficult

    def __getitem__(self, draw: Draw) -> Sample:
        image, boxes, labels, difficult = self.dataset.get_example(draw[0])
        # A difficult object that was simply left out would be learnt as background.
        labels = (labels + 1).where(~difficult | self.use_difficult, IGNORE)
        return self.transform((image, boxes, labels), random.Random(draw[1]))


class AspectBatches:
    """Shuffled batches of pictures of like shape, which need little padding."""

    def __init__(self, sizes: np.ndarray, batch_size: int, seed: int) -> None:
        self.shapes = np.round(2 * np.log2(sizes[:, 1] / sizes[:, 0]))
        self.batch_size, self.seed, self.epoch = batch_size, seed, 0

    def __len__(self) -> int:
        return math.ceil(len(self.shapes) / self.batch_size)

    def __iter__(self) -> Iterator[list[Draw]]:
        rng = np.random.default_rng([self.seed, self.epoch])
        self.epoch += 1
        order = np.lexsort((rng.random(len(self.shapes)), self.shapes))
        draws = [(int(picture), int(rng.integers(2**62))) for picture in order]
        for batch in rng.permutation(len(self)):
            yield draws[batch * self.batch_size : (batch + 1) * self.batch_size]


def training_loader(
    index: Index, config: ModelConfig, recipe: Recipe, device: torch.device, workers: int
) -> DataLoader:
    flips = {"x_flip": recipe.augment != "none", "y_flip": recipe.augment == "flip-both"}
    transform = Transform(config.min_size, config.max_size, **flips)
    on_gpu = device.type == "cuda"
    return DataLoader(
        TrainingSamples(index, transform, recipe.use_difficult),
        batch_sampler=AspectBatches(index.sizes, recipe.batch_size, recipe.seed),
        collate_fn=partial(make_batch, multiple=GPU_CANVAS_MULTIPLE if on_gpu else 1),
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=on_gpu,
        generator=torch.Generator(),  # else it draws from the generator that samples the anchors
    )
