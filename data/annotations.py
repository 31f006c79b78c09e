"""From annotations as their authors saved them to an index of boxes that lie on their objects."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data.index import Index
from utils.images import read_header
from utils.labels import class_order, match_names
from utils.messages import log


class Annotation(NamedTuple):
    """One picture's labels."""

    source: Path  # the file that holds them
    image: Path
    size: tuple[float, float] | None  # height and width, as that file states them
    names: list[str]
    boxes: np.ndarray  # [G, 4], continuous pixels
    difficult: list[bool]


class Repairs:
    """Counts what had to be put right, to report each kind once."""

    def __init__(self) -> None:
        self.files: dict[str, Counter[Path]] = defaultdict(Counter)

    def count(self, kind: str, file: Path, times: int = 1) -> None:
        if times:
            self.files[kind][file] += int(times)

    def report(self) -> None:
        for kind, files in self.files.items():
            others = f" and {len(files) - 1} more" if len(files) > 1 else ""
            log.warning(f"{files.total()} {kind}, in {next(iter(files))}{others}")
        self.files.clear()


def _turn_upright(boxes: np.ndarray, orientation: int, height: float, width: float) -> np.ndarray:
    """Carry boxes from the stored pixels through a quarter turn: EXIF orientations 5 to 8."""
    xs, ys = boxes[:, 1::2], boxes[:, ::2]
    xs = width - xs[:, ::-1] if orientation in (6, 7) else xs
    ys = height - ys[:, ::-1] if orientation in (7, 8) else ys
    return np.stack([xs[:, 0], ys[:, 0], xs[:, 1], ys[:, 1]], 1)


def _place(annotation: Annotation, repairs: Repairs) -> tuple[tuple[float, float], np.ndarray]:
    """The upright picture's size, and the boxes in its pixels."""
    source, image, stated, _, boxes, _ = annotation
    if not image.is_file():  # scoring a file of detections needs no pictures
        return stated or (math.inf, math.inf), boxes

    height, width, orientation = read_header(image)
    if orientation in (5, 6, 7, 8) and stated == (width, height) and height != width:
        repairs.count("picture(s) labelled before their EXIF rotation had boxes turned", source)
        return (height, width), _turn_upright(boxes, orientation, height, width)
    if stated and stated != (height, width):
        repairs.count("stated size(s) differ from the picture's own, which is used", source)
    elif orientation in range(2, 9) and (not stated or orientation < 5 or height == width):
        repairs.count("picture(s) with an EXIF rotation are taken as labelled upright", source)
    return (height, width), boxes


def build_index(annotations: Iterable[Annotation], repairs: Repairs) -> Index:
    images, sizes, counts, names, difficult = [], [], [], [], []
    boxes = [np.empty((0, 4), np.float32)]
    for annotation in annotations:
        size, placed = _place(annotation, repairs)
        clipped = placed.clip(0, size[::-1] * 2).astype(np.float32)
        usable = (clipped[:, 2:] > clipped[:, :2]).all(1)
        # Tools that count from 0 overstep by one pixel, which is not worth a message.
        overstep = (abs(clipped - placed) > 1.01).any(1) & usable
        repairs.count("box(es) past the edge were clipped", annotation.source, overstep.sum())
        repairs.count("empty box(es) were dropped", annotation.source, (~usable).sum())

        images.append(str(annotation.image))
        sizes.append(size)
        counts.append(usable.sum())
        boxes.append(clipped[usable])
        names += [annotation.names[i] for i in np.flatnonzero(usable)]
        difficult += [annotation.difficult[i] for i in np.flatnonzero(usable)]

    spellings = [name for name, _ in Counter(names).most_common()]
    label_names = class_order(spellings)
    labels = dict(zip(spellings, match_names(spellings, label_names), strict=True))
    return Index(
        label_names,
        np.array(images, str),
        np.array(sizes, np.float32).reshape(-1, 2),
        np.repeat(np.arange(len(images)), np.array(counts, np.int64)),
        np.concatenate(boxes),
        np.array([labels[name] for name in names], np.int64),
        np.array(difficult, bool),
    )
