"""From annotations as their authors saved them to an index of boxes that lie on their objects."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from data.index import Index
from data.listing import stem_of
from data.problems import Problems
from utils.images import Embedded, ImageFile, exists, read_header
from utils.labels import class_order, match_names
from utils.messages import FileError

Size = tuple[float, float]  # height and width


class Box(NamedTuple):
    name: str
    x1: float
    y1: float
    x2: float
    y2: float
    difficult: bool = False
    crowd: bool = False
    area: float = math.nan


class Annotation(NamedTuple):
    """One picture's labels: what every reader yields and every writer takes."""

    source: str  # the file to name when something is wrong with them
    image: ImageFile
    size: Size | None  # as the labels state it
    boxes: list[Box]
    relative: bool = False  # in shares of the picture's sides, not in pixels
    id: int | str | None = None


def id_key(value: object) -> int | str:
    """Tools write one id as 7, 7.0 and "7"."""
    if isinstance(value, int) and abs(value) < 10**18:
        return value
    text = str(value).removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) <= 18 else str(value)


def stated_size(height: object, width: object) -> Size | None:
    """None for the zeros, blanks and words that tools leave there."""
    try:
        size = float(str(height)), float(str(width))
    except ValueError:
        return None
    return size if all(0 < side < math.inf for side in size) else None


def are_shares(values: Iterable[float]) -> bool:
    """Of a picture's sides, with room for a box that runs past the edge. NaN is none."""
    return all(abs(value) <= 2 for value in values)


def rotated(box: Box, degrees: float) -> Box:
    """The upright box around one that CVAT turned about its centre."""
    if not degrees % 180 or not math.isfinite(degrees):
        return box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    x, y = (box.x1 + box.x2) / 2, (box.y1 + box.y2) / 2
    across, down = abs(box.x2 - x), abs(box.y2 - y)
    across, down = across * cos + down * sin, across * sin + down * cos
    return box._replace(x1=x - across, y1=y - down, x2=x + across, y2=y + down)


def _scaled(boxes: list[Box], size: Size) -> list[Box]:
    h, w = size
    return [Box(b.name, b.x1 * w, b.y1 * h, b.x2 * w, b.y2 * h, *b[5:]) for b in boxes]


def _turned(box: Box, orientation: int, size: Size) -> Box:
    """Carry a box from the stored pixels through a quarter turn: EXIF orientations 5 to 8."""
    x1, x2 = (size[1] - box.y2, size[1] - box.y1) if orientation in (6, 7) else (box.y1, box.y2)
    y1, y2 = (size[0] - box.x2, size[0] - box.x1) if orientation in (7, 8) else (box.x1, box.x2)
    return box._replace(x1=x1, y1=y1, x2=x2, y2=y2)


def _reach(boxes: list[Box], size: Size) -> float:
    """How far the boxes go, as a share of a picture of this size."""
    return max((max(box.y2 / size[0], box.x2 / size[1]) for box in boxes), default=0)


def _place(annotation: Annotation, problems: Problems) -> tuple[Size, list[Box]]:
    """The upright picture's size, and the boxes in its pixels."""
    source, image, stated, boxes, relative, _ = annotation
    if not relative and all(b.x2 <= 1.5 >= b.y2 for b in boxes) and any(b.x2 % 1 for b in boxes):
        raise FileError(source, "its boxes seem to be in shares of the picture, not in pixels")
    try:
        height, width, orientation = read_header(image)
    except FileError:
        if relative or exists(image):
            raise
        return stated or (math.inf, math.inf), boxes  # scoring saved detections needs no pictures

    size = (height, width)
    if orientation in (5, 6, 7, 8) and stated == (width, height) != size:
        problems.note(source, "picture(s) labelled before their EXIF rotation had boxes turned")
        boxes = _scaled(boxes, (width, height)) if relative else boxes
        return size, [_turned(box, orientation, size) for box in boxes]

    if stated and stated != size:
        if not relative and _reach(boxes, size) > 1.05 and _reach(boxes, stated) <= 1.01:
            raise FileError(
                source,
                f"its boxes fit the {stated[1]:g}x{stated[0]:g} that it states, but the picture is "
                f"{width}x{height}; was it resized or turned after it was labelled?",
            )
        problems.note(source, "stated size(s) differ from the picture's own, which is used")
    elif orientation in range(2, 9) and (not stated or orientation < 5 or height == width):
        problems.note(source, "picture(s) with an EXIF rotation are taken as labelled upright")
    return size, _scaled(boxes, size) if relative else boxes


def build_index(annotations: Iterable[Annotation], problems: Problems) -> Index:
    sources, images, spans, sizes, ids, counts, names = [], [], [], [], [], [], []
    numbers = array("d")
    for annotation in annotations:
        try:
            size, boxes = _place(annotation, problems)
        except FileError as error:
            problems.fail(error)
            continue
        image = annotation.image
        sources.append(annotation.source)
        images.append(str(image))
        spans.append(image[2:] if isinstance(image, Embedded) else (0, 0))
        sizes.append(size)
        ids.append(annotation.id)
        counts.append(len(boxes))
        for box in boxes:
            names.append(box.name)
            numbers.extend(box[1:])

    table = np.frombuffer(numbers).reshape(-1, len(Box._fields) - 1)
    owners = np.repeat(np.arange(len(images)), np.array(counts, np.int64))
    picture_sizes = np.array(sizes, np.float64).reshape(-1, 2)
    corners, usable, repairs = _repair(table[:, :4], picture_sizes[owners])
    for kind, rows in repairs.items():
        for picture, times in Counter(owners[rows].tolist()).items():
            problems.note(sources[picture], kind, times)

    names = [names[row] for row in np.flatnonzero(usable).tolist()]
    spellings = [name for name, _ in Counter(names).most_common()]
    label_names = class_order(spellings)
    labels = dict(zip(spellings, match_names(spellings, label_names), strict=True))
    corners, (difficult, crowd, areas) = corners[usable], table[usable, 4:].T
    return Index(
        label_names,
        images=np.array(images, str),
        spans=np.array(spans, np.int64).reshape(-1, 2),
        sizes=picture_sizes,
        ids=_coco_ids(ids, images),
        owners=owners[usable],
        boxes=corners.astype(np.float32),
        labels=np.array([labels[name] for name in names], np.int64),
        difficult=difficult + crowd > 0,
        crowd=crowd > 0,
        areas=np.where(areas > 0, areas, (corners[:, 2:] - corners[:, :2]).prod(1)),
    )


def _coco_ids(stated: list[int | str | None], images: list[str]) -> np.ndarray:
    """The data's own. Or else stems, if they are numbers, as other tools take them. Or 1 to N."""
    if None not in stated and len(set(stated)) == len(images):
        return np.array(stated)
    numbers = [id_key(stem_of(image)) for image in images]
    if len({number for number in numbers if isinstance(number, int)}) == len(images):
        return np.array(numbers)
    return np.arange(len(images)) + 1


SWAPPED = "box(es) with swapped corners were put right"


def _repair(
    given: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """The boxes put right, which of them are usable, and which needed what."""
    ordered = np.sort(given.reshape(-1, 2, 2), 1).reshape(-1, 4)
    clipped = ordered.clip(0, np.tile(sizes[:, ::-1], 2))
    usable = (clipped[:, 2:].astype(np.float32) > clipped[:, :2].astype(np.float32)).all(1)
    # Tools that count from 0 where VOC counts from 1 overstep by a pixel: not worth a message.
    overstep = (abs(clipped - ordered) > 1.01).any(1)
    repairs = {
        SWAPPED: (ordered != given).any(1) & usable,
        "box(es) past the edge were clipped": overstep & usable,
        "empty box(es) were dropped": ~usable,
    }
    return clipped, usable, repairs


def annotations_of(index: Index) -> Iterator[Annotation]:
    """The inverse of `build_index`."""
    columns = (index.labels, index.boxes, index.difficult, index.crowd, index.areas)
    for picture in range(len(index)):
        rows = index.rows(picture)
        boxes = [
            Box(index.label_names[label], *corners, *rest)
            for label, corners, *rest in zip(*(c[rows].tolist() for c in columns), strict=True)
        ]
        size, file = tuple(index.sizes[picture].tolist()), index.file(picture)
        yield Annotation(str(file), file, size, boxes, id=index.ids[picture].item())
