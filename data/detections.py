"""Files of detections: our detections.json, COCO's results, and the VOC devkit's result files."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data.annotations import id_key
from data.coco import coco_bbox
from data.index import Index
from data.listing import stem_of
from data.sources import Split
from data.voc import from_voc_pixels, to_voc_pixels
from utils.files import atomic_write, read_json, read_text, safe_name
from utils.labels import name_key
from utils.messages import FileError, UserError, log
from utils.metrics import Found


class Record(NamedTuple):
    """An entry of detections.json."""

    image: str
    label: str
    score: float
    box: Sequence[float]


def write_entries(entries: Iterable[dict[str, Any]], path: Path) -> None:
    """An entry a line, written as they come."""
    with atomic_write(path) as file:
        file.write(b"[")
        for number, entry in enumerate(entries):
            file.write(f"{',' if number else ''}\n{json.dumps(entry)}".encode())
        file.write(b"\n]\n")


def write_results(found: Found, names: Sequence[str], split: Split, out: Path) -> None:
    """A split's detections in all three forms."""
    index, devkit = split.pictures, out / "voc-results"
    devkit.mkdir(parents=True, exist_ok=True)
    images, ids = index.images.tolist(), index.ids.tolist()
    rows = list(zip(*(column.tolist() for column in found), strict=True))
    records = (Record(images[i], names[label], score, box) for i, label, box, score in rows)
    write_entries((record._asdict() for record in records), out / "detections.json")

    category_ids = {name_key(name): number for number, name in split.categories().items()}
    categories = [category_ids.get(name_key(name)) for name in names]
    results = (
        {
            "image_id": ids[i],
            "category_id": categories[label],
            "bbox": coco_bbox(box),
            "score": score,
        }
        for i, label, box, score in rows
        if categories[label] is not None
    )
    write_entries(results, out / "coco-results.json")

    for label, name in enumerate(names):
        mine = found.labels == label
        numbers = np.column_stack([found.scores[mine], to_voc_pixels(found.boxes[mine])])
        with atomic_write(devkit / safe_name(f"comp4_det_{split.name}_{name}.txt")) as file:
            for picture, values in zip(found.pictures[mine], numbers, strict=True):
                line = " ".join([stem_of(images[picture]), *(f"{value:.9g}" for value in values)])
                file.write(f"{line}\n".encode())
    log.info(f"Wrote detections.json, coco-results.json and voc-results/ in {out}")


def _five_numbers(values: Sequence[str | float]) -> list[float]:
    numbers = [float(value) for value in values]
    if len(numbers) != 5 or not all(map(math.isfinite, numbers)):
        raise ValueError(values)
    return numbers


def _read_json(path: Path, split: Split) -> Iterator[Record]:
    entries = read_json(str(path))
    if not isinstance(entries, list):
        raise FileError(path, "not a list of detections")
    if is_coco := bool(entries) and isinstance(entries[0], dict) and "image_id" in entries[0]:
        index, categories = split.pictures, split.categories()
        images = dict(zip(map(id_key, index.ids.tolist()), index.images.tolist(), strict=True))
        if split.format != "coco" and any(id_key(stem_of(p)) != i for i, p in images.items()):
            log.warning(
                "The data has no COCO ids, so those that `convert --to=coco` gives are used"
            )

    for number, entry in enumerate(entries, 1):
        try:
            score, *box = _five_numbers([entry["score"], *entry["bbox" if is_coco else "box"]])
            if not is_coco:
                yield Record(str(entry["image"]), str(entry["label"]), score, box)
                continue
            image, category = id_key(entry["image_id"]), id_key(entry["category_id"])
            label = categories.get(category, f"category {category}")
            corners = [*box[:2], box[0] + box[2], box[1] + box[3]]
            yield Record(images.get(image, str(entry["image_id"])), label, score, corners)
        except (KeyError, TypeError, ValueError, OverflowError):
            keys = (
                "image_id, category_id, score and bbox"
                if is_coco
                else "image, label, score and box"
            )
            raise FileError(
                path, f"entry {number} needs {keys}, the last of four numbers"
            ) from None


def _read_devkit(folder: Path, split: Split) -> Iterator[Record]:
    """A file for each class, such as comp4_det_test_dog.txt: `image score xmin ymin xmax ymax`."""
    files = defaultdict(list)
    for path in sorted(folder.glob("[!.]*.txt")):
        ending = name_key(f"_{path.name}").endswith
        fitting = [
            n for n in split.pictures.label_names if ending(name_key(safe_name(f"_{n}.txt")))
        ]
        if fitting:
            files[max(fitting, key=len)].append(path)
        else:
            log.warning(f"{path} is named after no class of the split, and is not scored")
    if not files:
        raise FileError(folder, "has no detections.json, and no result file for any class")

    for label, paths in files.items():
        # big_dog.txt ends like dog.txt, so the file that names the split and the class wins.
        own = name_key(safe_name(f"_{split.name}_{label}.txt"))
        path, *others = [path for path in paths if name_key(path.name).endswith(own)] or paths
        if others:
            raise UserError(f"{path} and {others[0]} both hold results for {label!r}")
        for number, line in enumerate(read_text(str(path)).splitlines(), 1):
            if line.strip():
                image, *values = line.strip().rsplit(maxsplit=5)
                try:
                    score, *box = _five_numbers(values)
                except ValueError:
                    cause = f"line {number} is not 'image score xmin ymin xmax ymax'"
                    raise FileError(path, cause) from None
                yield Record(image, label, score, box)


def _match_pictures(names: Iterable[str], index: Index, source: Path) -> dict[str, int]:
    """Each name's picture, or -1: by its path, or else by its stem where that is unique."""
    paths = index.images.tolist()
    by_path = {os.path.realpath(path): i for i, path in enumerate(paths)}
    by_stem = defaultdict(list)
    for i, path in enumerate(paths):
        by_stem[stem_of(path)].append(i)

    pictures = {name: by_path.get(os.path.realpath(name), -1) for name in names}
    named_by_path = set(pictures.values())
    claimed: dict[int, str] = {}
    for name in [name for name, picture in pictures.items() if picture < 0]:
        fitting = by_stem.get(name) or by_stem.get(stem_of(name), [])
        fitting = [picture for picture in fitting if picture not in named_by_path]
        if len(fitting) > 1:
            raise FileError(source, f"{name!r} could be {paths[fitting[0]]} or {paths[fitting[1]]}")
        if fitting:
            pictures[name] = fitting[0]
            if (other := claimed.setdefault(fitting[0], name)) != name:
                raise FileError(source, f"both {other!r} and {name!r} could be {paths[fitting[0]]}")
    return pictures


def read_detections(path: Path, split: Split) -> tuple[Found, list[str]]:
    """The detections on a split's pictures, and the names of their labels."""
    if not path.exists():
        raise FileError(path, "no such file or folder")
    path = path / "detections.json" if (path / "detections.json").exists() else path
    records = list(_read_devkit(path, split) if path.is_dir() else _read_json(path, split))

    images = dict.fromkeys(record.image for record in records)
    picture_of = _match_pictures(images, split.pictures, path)
    label_of = {name: i for i, name in enumerate(sorted({record.label for record in records}))}
    classes = set(map(name_key, split.pictures.label_names))
    strangers = {
        "pictures": ([name for name in images if picture_of[name] < 0], picture_of),
        "classes": ([name for name in label_of if name_key(name) not in classes], label_of),
    }
    for kind, (unknown, every) in strangers.items():
        if unknown and len(unknown) == len(every):
            raise FileError(path, f"none of its {kind}, such as {unknown[0]!r}, is in {split.name}")
        if unknown:
            log.warning(f"{len(unknown)} {kind}, such as {unknown[0]!r}, are not in {split.name}")

    records = [record for record in records if picture_of[record.image] >= 0]
    boxes = np.array([record.box for record in records]).reshape(-1, 4)
    found = Found(
        np.array([picture_of[record.image] for record in records], np.int64),
        np.array([label_of[record.label] for record in records], np.int64),
        from_voc_pixels(boxes) if path.is_dir() else boxes,
        np.array([record.score for record in records]),
    )
    return found, list(label_of)
