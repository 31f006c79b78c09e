"""The index that a data set is read into: flat NumPy arrays, whatever its size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from utils.labels import match_names
from utils.messages import UserError


@dataclass(frozen=True)
class Index:
    """N pictures and their M boxes. Boxes are in the pixels of the upright picture."""

    label_names: tuple[str, ...]
    images: np.ndarray  # str [N], paths
    sizes: np.ndarray  # [N, 2], height and width
    owners: np.ndarray  # int64 [M], each box's picture, ascending
    boxes: np.ndarray  # float32 [M, 4]
    labels: np.ndarray  # int64 [M], places in label_names
    difficult: np.ndarray  # bool [M]

    def __len__(self) -> int:
        return len(self.images)

    def rows(self, picture: int) -> slice:
        """Where one picture's boxes are."""
        return slice(*np.searchsorted(self.owners, [picture, picture + 1]))

    def most_boxes(self) -> int:
        """The count in the most crowded picture."""
        return int(np.bincount(self.owners, minlength=1).max())

    def select(self, wanted: np.ndarray) -> "Index":
        """The pictures at which `wanted` is true."""
        rows = wanted[self.owners]
        owners = (np.cumsum(wanted) - 1)[self.owners[rows]]
        per_box = (self.boxes[rows], self.labels[rows], self.difficult[rows])
        return Index(self.label_names, self.images[wanted], self.sizes[wanted], owners, *per_box)

    def head(self, count: int | None) -> "Index":
        """The first `count` pictures, or all for None."""
        return self if count is None else self.select(np.arange(len(self)) < count)

    def relabel(self, label_names: Sequence[str]) -> "Index":
        """The same boxes, numbered by another list of names."""
        labels = np.array(match_names(self.label_names, label_names), np.int64)[self.labels]
        if (labels < 0).any():
            row = labels.argmin()
            image, name = self.images[self.owners[row]], self.label_names[self.labels[row]]
            raise UserError(f"{image}: its class {name!r} is not one of {', '.join(label_names)}")
        return replace(self, label_names=tuple(label_names), labels=labels)


def join(indexes: Sequence[Index], label_names: Sequence[str]) -> Index:
    """One index after another, under one list of names."""
    parts = [index.relabel(label_names) for index in indexes]
    starts = np.cumsum([0, *map(len, parts[:-1])])
    parts = [replace(p, owners=p.owners + start) for p, start in zip(parts, starts, strict=True)]
    arrays = ("images", "sizes", "owners", "boxes", "labels", "difficult")
    columns = (np.concatenate([getattr(part, name) for part in parts]) for name in arrays)
    return Index(tuple(label_names), *columns)
