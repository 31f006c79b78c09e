"""COCO: a JSON file for each split, with boxes as `x, y, width, height`."""

import json
import math
import mmap
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from data.annotations import Annotation, Box, id_key, rotated, stated_size
from data.listing import Listing, parts_of
from data.problems import Problems
from data.source import Source
from data.splits import split_word
from utils.files import MAX_FILE_BYTES, read_json
from utils.images import copy_image
from utils.labels import clean_name
from utils.messages import FileError

# The official folder also has these, about the same pictures.
OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
MISSHAPEN = (KeyError, TypeError, ValueError, AttributeError, OverflowError)


def _speaks_of_images(file: str) -> bool:
    """Without parsing it, so that a damaged file still counts, and is reported."""
    size = os.path.getsize(file)
    if not 0 < size <= MAX_FILE_BYTES:
        return bool(size) or "annotations" in os.path.basename(file)
    with open(file, "rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as content:
        encoding = "utf-16-le" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
        name, images, *others = (
            content.find(f'"{word}"'.encode(encoding)) >= 0
            for word in ("file_name", "images", "categories", "annotations")
        )
        return name or (images and any(others))


def _without_outlines(entry: dict[str, Any]) -> dict[str, Any]:
    """They are most of a file's size, so they go as soon as they are parsed."""
    entry.pop("segmentation", None)
    entry.pop("keypoints", None)
    return entry


class COCOSource(Source):
    format = "coco"

    @staticmethod
    def find(listing: Listing) -> list[str]:
        files = listing.ending(".json")
        files = [f for f in files if not os.path.basename(f).startswith(OTHER_TASKS)] or files
        files = [file for file in files if _speaks_of_images(file)]
        # FiftyOne keeps the whole original there, beside the part that it has pictures for.
        return [file for file in files if Path(file).parent.name != "raw"] or files

    def __init__(self, path: str, files: list[str], listing: Listing, problems: Problems) -> None:
        self.listing = listing
        self.names: dict[str, dict[int | str, str]] = {}

        stems = [Path(file).stem for file in files]
        names = [s.partition("instances_")[2] or split_word(s) for s in stems]
        # Beside train.json, any other name is a split's too. Without one, they are all parts.
        names = (
            [name or stem for name, stem in zip(names, stems, strict=True)] if any(names) else names
        )
        self.files = listing.by_split(files, names)
        super().__init__(path, list(self.files), problems)

    def categories(self, split: str) -> dict[int | str, str]:
        split = self.own_split(split) or self.splits[0]
        self.read(split)
        files = self.files[split]
        return self.names.get(files[0], {}) if len(files) == 1 else super().categories(split)

    def annotations(self, split: str) -> Iterator[Annotation]:
        for file in self.files[split]:
            with self.problems.collecting():
                yield from self._read_file(file, split)

    def _read_file(self, file: str, split: str) -> Iterator[Annotation]:
        content = read_json(file, _without_outlines)
        try:
            images = {id_key(image["id"]): image for image in content["images"]}
            names = {
                id_key(c["id"]): clean_name("" if c["name"] is None else str(c["name"]))
                for c in content["categories"]
            }
            entries = defaultdict(list)
            for entry in content.pop("annotations", ()):
                entries[id_key(entry["image_id"])].append(entry)
        except MISSHAPEN as error:
            missing = f"; {error} is missing" if isinstance(error, KeyError) else ""
            cause = f"not COCO's lists of images, annotations and categories{missing}"
            raise FileError(file, cause) from None
        for kind, distinct in (("images", images), ("categories", names)):
            if len(distinct) < len(content[kind]):
                raise FileError(file, f"two of its {kind} have the same id")

        # Roboflow's parent category may share a class's name. The class's own id should win.
        used = {id_key(entry.get("category_id")) for each in entries.values() for entry in each}
        self.names[file] = dict(sorted(names.items(), key=lambda item: item[0] in used))

        for image_id, image in images.items():
            with self.problems.collecting():
                name = str(image.get("file_name") or f"image {image_id}")
                source = f"{file}: {name}"
                boxes = self.problems.each(partial(_box, names, source), entries.pop(image_id, ()))
                found = self.listing.find_picture(name, file, split)
                path = found or os.path.join(os.path.dirname(file), *parts_of(name))
                size = stated_size(image.get("height"), image.get("width"))
                yield Annotation(source, path, size, boxes, id=image_id)
        orphans = sum(map(len, entries.values()))
        self.problems.note(file, "box(es) of images that are not listed were dropped", orphans)


def _box(names: Mapping[int | str, str], source: str, entry: dict[str, Any]) -> Box:
    name = names.get(id_key(entry.get("category_id")))
    if not name:
        raise FileError(source, f"category_id {entry.get('category_id')!r} has no name")
    try:
        x, y, width, height = map(float, entry["bbox"])
        if not math.isfinite(x + y + width + height) or isinstance(entry["bbox"], str):
            raise ValueError
        crowd = bool(int(entry.get("iscrowd") or 0))
        difficult = bool(int(entry.get("difficult") or 0))
        attributes = entry.get("attributes")
        degrees = float(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0
        area = float(entry.get("area") or math.nan)
    except MISSHAPEN:
        cause = f"annotation {entry.get('id')} needs a bbox of four numbers, and numbers for flags"
        raise FileError(source, cause) from None
    box = Box(name, x, y, x + width, y + height, difficult, crowd and not difficult, area)
    return rotated(box, degrees) if degrees else box


def coco_bbox(corners: Sequence[float]) -> list[float]:
    x1, y1, x2, y2 = corners
    return [round(value, 4) for value in (x1, y1, x2 - x1, y2 - y1)]


def write_coco(
    splits: Mapping[str, Mapping[str, Annotation]], classes: Mapping[str, int | str], out: Path
) -> None:
    """The official layout, but with one folder of pictures, as splits may share them."""
    for name in ("annotations", "images"):
        (out / name).mkdir()
    categories = [{"id": number, "name": name} for name, number in classes.items()]

    for split, pictures in splits.items():
        images = []
        entries: list[dict[str, Any]] = []
        for filename, (_, image, size, boxes, _, image_id) in pictures.items():
            copy_image(image, out / "images" / filename)
            height, width = map(int, size or (0, 0))
            images.append({"id": image_id, "file_name": filename, "height": height, "width": width})
            for box in boxes:
                entry = {
                    "id": len(entries) + 1,
                    "image_id": image_id,
                    "category_id": classes[box.name],
                    "bbox": coco_bbox(box[1:5]),
                    "area": box.area,
                    "iscrowd": int(box.difficult),  # the one flag that makes COCO's tools ignore it
                }
                entries.append(entry | ({"difficult": 1} if box.difficult > box.crowd else {}))
        content = {"info": {}, "images": images, "annotations": entries, "categories": categories}
        (out / f"annotations/instances_{split}.json").write_text(json.dumps(content))
