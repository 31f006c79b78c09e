"""Training batches. Order and augmentation depend on the seed alone, not on the workers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from config import ModelConfig, Recipe
from data.index import Index
from data.transforms import Transform
from utils import ranks, signals
from utils.images import ImageFile
from utils.messages import FileError
from utils.preprocess import to_tensor
from utils.structures import IGNORE, Batch, Sample, make_batch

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

    def __getitems__(self, draws: list[Draw]) -> list[Sample] | FileError:
        try:
            return [self[draw] for draw in draws]
        except FileError as error:  # raised in a worker, it would reach the user inside a trace
            return error

    def __getitem__(self, draw: Draw) -> Sample:
        examples = [
            (to_tensor(image), torch.tensor(boxes), torch.tensor(labels))
            for image, boxes, labels in draw.pictures
        ]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(draw.seed)
            return self.transform(*examples)


class AspectBatches:
    """Shuffled batches of pictures of like shape, which need little padding.

    It yields one rank's share of `epoch`, less the first `skip`, and then moves to the next epoch.
    """

    def __init__(self, index: Index, recipe: Recipe, transform: Transform) -> None:
        self.index, self.recipe, self.partners = index, recipe, transform.partners
        self.epoch = self.skip = 0
        aspects = index.sizes[:, 1] / index.sizes[:, 0]
        self.shapes = np.round(2 * np.log2(aspects)) * (transform.resize == "keep")
        # Such an object, if it were simply left out, would be learnt as background.
        ignored = index.crowd if recipe.use_difficult else index.difficult
        self.labels = np.where(ignored, IGNORE, index.labels)

    def __len__(self) -> int:
        return math.ceil(len(self.index) / self.recipe.batch_size / ranks.world_size())

    def plan(self) -> list[np.ndarray]:
        """Each batch's rows of a picture and a seed."""
        rng = np.random.default_rng([self.recipe.seed, self.epoch])
        order = np.lexsort((rng.random(len(self.shapes)), self.shapes))
        draws = np.column_stack([order, rng.integers(2**62, size=len(order))])
        size, world = self.recipe.batch_size, ranks.world_size()
        # A few batches come twice if that is needed to give every rank as many.
        batches = np.resize(rng.permutation(math.ceil(len(order) / size)), (len(self), world))
        return [draws[start : start + size] for start in batches[self.skip :, ranks.rank()] * size]

    def __iter__(self) -> Iterator[list[Draw]]:
        plan, self.epoch, self.skip = self.plan(), self.epoch + 1, 0
        for batch in plan:
            yield [self.draw(*row) for row in batch.tolist()]

    def draw(self, picture: int, seed: int) -> Draw:
        others = np.random.default_rng(seed).integers(len(self.index), size=self.partners)
        return Draw([self._labelled(i) for i in (picture, *others.tolist())], seed)

    def _labelled(self, picture: int) -> Labelled:
        rows = self.index.rows(picture)
        return Labelled(self.index.file(picture), self.index.boxes[rows], self.labels[rows])


def training_transform(config: ModelConfig, recipe: Recipe) -> Transform:
    return Transform(config.min_size, config.max_size, config.resize, recipe.augment)


def _collate(samples: list[Sample] | FileError, multiple: int) -> Batch | FileError:
    return samples if isinstance(samples, FileError) else make_batch(samples, multiple)


class _Loader(DataLoader):
    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        for batch in super().__iter__():
            if isinstance(batch, FileError):
                raise batch
            yield batch


def training_loader(
    index: Index, transform: Transform, recipe: Recipe, device: torch.device, workers: int
) -> DataLoader:
    on_gpu = device.type == "cuda"
    return _Loader(
        TrainingSamples(transform),
        batch_sampler=AspectBatches(index, recipe, transform),
        collate_fn=partial(_collate, multiple=GPU_CANVAS_MULTIPLE if on_gpu else 1),
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=on_gpu,
        generator=torch.Generator(),  # else it draws from the generator that samples the anchors
    )


@contextmanager
def run_loader(*arguments: Any) -> Iterator[DataLoader]:
    """A `training_loader` whose workers outlast Ctrl-C, and end with the block."""
    loader = training_loader(*arguments)
    loader.worker_init_fn = signals.ignore_stops
    try:
        yield loader
    finally:
        if loader._iterator:
            loader._iterator._shutdown_workers()  # type: ignore[attr-defined]


def epoch_batches(loader: DataLoader, epoch: int, skip: int) -> Iterator[tuple[Batch, list[str]]]:
    """An epoch's batches from `skip` on, each with its pictures' names."""
    sampler: AspectBatches = loader.batch_sampler  # type: ignore[assignment]
    sampler.epoch, sampler.skip = epoch, skip
    names = (sampler.index.images[rows[:, 0]].tolist() for rows in sampler.plan())
    yield from zip(loader, names, strict=True)


def plain_batches(index: Index, config: ModelConfig, recipe: Recipe) -> Iterator[tuple[int, Batch]]:
    """This rank's share of the pictures by their places, one at a time and not augmented."""
    transform = training_transform(config, replace(recipe, augment=()))
    samples, draws = TrainingSamples(transform), AspectBatches(index, recipe, transform)
    for picture in range(ranks.rank(), len(index), ranks.world_size()):
        yield picture, make_batch([samples[draws.draw(picture, seed=0)]])
