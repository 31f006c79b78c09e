"""The index that every format is read into: flat NumPy arrays, whatever the data's size."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from utils.fitting import Objects
from utils.images import Embedded, ImageFile
from utils.labels import match_names
from utils.messages import FileError
from utils.metrics import Truth

PER_PICTURE = ("images", "spans", "sizes", "ids")
PER_BOX = ("boxes", "labels", "difficult", "crowd", "areas")


@dataclass(frozen=True)
class Index:
    """N pictures and their M boxes. Boxes are in the pixels of the upright picture."""

    label_names: tuple[str, ...]
    images: np.ndarray  # str [N], paths; for an embedded picture, its container's and its name
    spans: np.ndarray  # int64 [N, 2], an embedded picture's offset and length, and else zeros
    sizes: np.ndarray  # [N, 2], height and width
    ids: np.ndarray  # [N], what COCO's files call the pictures
    owners: np.ndarray  # int64 [M], each box's picture, ascending
    boxes: np.ndarray  # float32 [M, 4]
    labels: np.ndarray  # int64 [M], places in label_names
    difficult: np.ndarray  # bool [M], need not be found; crowds are too
    crowd: np.ndarray  # bool [M], a region of many objects
    areas: np.ndarray  # [M], the object's own where the data states it, and else its box's

    def __len__(self) -> int:
        return len(self.images)

    def file(self, picture: int) -> ImageFile:
        path, (offset, length) = str(self.images[picture]), self.spans[picture].tolist()
        return Embedded(*os.path.split(path), offset, length) if offset else path

    def files(self) -> list[ImageFile]:
        return [self.file(picture) for picture in range(len(self))]

    def rows(self, picture: int) -> slice:
        """Where one picture's boxes are."""
        return slice(*np.searchsorted(self.owners, [picture, picture + 1]))

    def most_boxes(self) -> int:
        """The count in the most crowded picture."""
        return int(np.bincount(self.owners, minlength=1).max())

    def objects(self) -> Objects:
        wanted = ~self.difficult
        return Objects(self.boxes[wanted], self.labels[wanted], self.sizes[self.owners[wanted]])

    def truth(self) -> Truth:
        return Truth(self.owners, self.labels, self.boxes, self.difficult, self.crowd)

    def spread(self, count: int) -> "Index":
        """At most `count` pictures, from all over it."""
        places = np.linspace(0, len(self) - 1, count).round()
        return self.select(np.isin(np.arange(len(self)), places))

    def select(self, wanted: np.ndarray) -> "Index":
        """The pictures at which `wanted` is true."""
        rows = wanted[self.owners]
        return replace(
            self,
            owners=(np.cumsum(wanted) - 1)[self.owners[rows]],
            **{name: getattr(self, name)[wanted] for name in PER_PICTURE},
            **{name: getattr(self, name)[rows] for name in PER_BOX},
        )

    def head(self, count: int | None) -> "Index":
        """The first `count` pictures, or all for None."""
        return self if count is None else self.select(np.arange(len(self)) < count)

    def relabel(self, label_names: Sequence[str]) -> "Index":
        """The same boxes, numbered by another list of names."""
        labels = np.array(match_names(self.label_names, label_names), np.int64)[self.labels]
        if (labels < 0).any():
            row = labels.argmin()
            image, name = self.images[self.owners[row]], self.label_names[self.labels[row]]
            raise FileError(image, f"its class {name!r} is not one of {', '.join(label_names)}")
        return replace(self, label_names=tuple(label_names), labels=labels)


def join(indexes: Sequence[Index], label_names: Sequence[str]) -> Index:
    """One index after another, under one list of names."""
    parts = [index.relabel(label_names) for index in indexes]
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0, *map(len, parts[:-1])])
    parts = [replace(p, owners=p.owners + start) for p, start in zip(parts, starts, strict=True)]
    names = ("owners", *PER_PICTURE, *PER_BOX)
    columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    return Index(tuple(label_names), **columns | {"ids": np.arange(sum(map(len, parts))) + 1})
