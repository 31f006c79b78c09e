"""Files of detections: our detections.json, and the VOC devkit's result files."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from data.index import Index
from data.voc import from_voc_pixels
from utils.files import atomic_write, read_text
from utils.labels import match_names, name_key
from utils.messages import UserError, first_line, log
from utils.metrics import Found, Scores, Truth, voc_scores


class Record(NamedTuple):
    """An entry of detections.json."""

    image: str
    label: str
    score: float
    box: Sequence[float]


def write_detections(
    records: Iterable[tuple[str, str, float, Sequence[float]]], path: Path
) -> None:
    """An entry a line, written as they come."""
    with atomic_write(path) as file:
        file.write(b"[")
        for number, record in enumerate(records):
            entry = json.dumps(Record(*record)._asdict())
            file.write(f"{',' if number else ''}\n{entry}".encode())
        file.write(b"\n]\n")


def _read_json(path: Path) -> Iterator[Record]:
    try:
        entries = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: broken JSON: {first_line(error)}") from None
    if not isinstance(entries, list):
        raise UserError(f"{path}: not a list of detections")

    for number, entry in enumerate(entries, 1):
        try:
            score, *box = _five_numbers([entry["score"], *entry["box"]])
            yield Record(str(entry["image"]), str(entry["label"]), score, box)
        except (KeyError, TypeError, ValueError):
            raise UserError(
                f"{path}: entry {number} needs an image, a label, a score and a box of four numbers"
            ) from None


def _five_numbers(values: Sequence[str | float]) -> list[float]:
    numbers = [float(value) for value in values]
    if len(numbers) != 5 or not all(map(math.isfinite, numbers)):
        raise ValueError(values)
    return numbers


def _read_devkit(folder: Path, label_names: Sequence[str], split: str) -> Iterator[Record]:
    """A file for each class, such as comp4_det_test_dog.txt: `image score xmin ymin xmax ymax`."""
    files = defaultdict(list)
    for path in sorted(folder.glob("[!.]*.txt")):
        fitting = [n for n in label_names if name_key(f"_{path.stem}").endswith(name_key(f"_{n}"))]
        if fitting:
            files[max(fitting, key=len)].append(path)
        else:
            log.warning(f"{path} is named after no class of the split, and is not scored")
    if not files:
        raise UserError(f"{folder}: has no detections.json, and no result file for any class")

    for label, paths in files.items():
        path, *others = [path for path in paths if f"_{split}_" in path.name] or paths
        if others:
            raise UserError(f"{path} and {others[0]} both hold results for {label!r}")
        for number, line in enumerate(read_text(path).splitlines(), 1):
            if line.strip():
                image, *values = line.strip().rsplit(maxsplit=5)
                try:
                    score, *box = _five_numbers(values)
                except ValueError:
                    problem = "is not 'image score xmin ymin xmax ymax'"
                    raise UserError(f"{path}: line {number} {problem}") from None
                yield Record(image, label, score, box)


def _match_pictures(names: Iterable[str], index: Index, source: Path) -> dict[str, int]:
    """Each name's picture, or -1: by its path, or else by its stem where that is unique."""
    by_path = {os.path.realpath(path): i for i, path in enumerate(index.images)}
    by_stem = defaultdict(list)
    for i, path in enumerate(index.images):
        by_stem[Path(path).stem].append(i)

    pictures = {name: by_path.get(os.path.realpath(name), -1) for name in names}
    named_by_path = set(pictures.values())
    claimed: dict[int, str] = {}
    for name in [name for name, picture in pictures.items() if picture < 0]:
        given = PureWindowsPath(name)
        fitting = by_stem.get(given.name) or by_stem.get(given.stem, [])
        fitting = [picture for picture in fitting if picture not in named_by_path]
        if len(fitting) > 1:
            first, second = index.images[fitting[:2]]
            raise UserError(f"{source}: {name!r} could be {first} or {second}")
        if fitting:
            pictures[name] = fitting[0]
            if (other := claimed.setdefault(fitting[0], name)) != name:
                picture = index.images[fitting[0]]
                raise UserError(f"{source}: both {other!r} and {name!r} could be {picture}")
    return pictures


def read_detections(path: Path, index: Index, split: str) -> Found:
    """The detections on an index's pictures and classes. Any others are reported and left out."""
    if not path.exists():
        raise UserError(f"{path}: no such file or folder")
    path = path / "detections.json" if (path / "detections.json").exists() else path
    from_devkit = path.is_dir()
    records = list(
        _read_devkit(path, index.label_names, split) if from_devkit else _read_json(path)
    )

    picture_of = _match_pictures(dict.fromkeys(record.image for record in records), index, path)
    names = sorted({record.label for record in records})
    label_of = dict(zip(names, match_names(names, index.label_names), strict=True))
    for kind, places in (("pictures", picture_of), ("classes", label_of)):
        unknown = [name for name, place in places.items() if place < 0]
        if unknown and len(unknown) == len(places):
            raise UserError(f"{path}: none of its {kind}, such as {unknown[0]!r}, is in {split}")
        if unknown:
            log.warning(f"{len(unknown)} {kind}, such as {unknown[0]!r}, are not in {split}")

    pictures = np.array([picture_of[record.image] for record in records], np.int64)
    labels = np.array([label_of[record.label] for record in records], np.int64)
    boxes = np.array([record.box for record in records]).reshape(-1, 4)
    boxes = from_voc_pixels(boxes) if from_devkit else boxes
    scores = np.array([record.score for record in records])
    return Found(pictures, labels, boxes, scores)


def score_detections(found: Found, index: Index, metric: str) -> Scores:
    """Detections whose picture or class is not in the index do not count."""
    known = (found.labels >= 0) & (found.pictures >= 0) & (found.pictures < len(index))
    truth = Truth(index.owners, index.labels, index.boxes, index.difficult)
    return voc_scores(Found(*(column[known] for column in found)), truth, index.label_names, metric)
