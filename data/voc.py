"""PASCAL VOC's layout: Annotations/ID.xml, JPEGImages/ID.jpg and ImageSets/Main/SPLIT.txt."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from data.annotations import Annotation, Repairs, build_index
from data.index import Index
from utils.files import read_text
from utils.images import is_image
from utils.labels import class_order
from utils.messages import UserError, first_line

CORNERS = ("xmin", "ymin", "xmax", "ymax")
FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}
# VOC counts pixels from 1 and includes the last one. No other file knows that.
ORIGIN = np.array([1, 1, 0, 0])


def from_voc_pixels(corners: np.ndarray) -> np.ndarray:
    return corners - ORIGIN


def _child(folder: Path, *names: str) -> Path | None:
    """The first of these subfolders that exists, in any letter case."""
    found = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}
    return next((found[name] for name in names if name in found), None)


def _find_annotations(path: Path) -> Path:
    """The Annotations folder in `path`, or in the one data set up to two levels below it."""
    if not path.is_dir():
        raise UserError(f"{path}: {'not a folder' if path.exists() else 'no such folder'}")
    for above in ("", "*/", "*/*/"):
        found = [p for p in sorted(path.glob(f"{above}[Aa]nnotations")) if p.is_dir()]
        found = [p for p in found if "__MACOSX" not in p.parts]
        if len(found) > 1:
            sets = ",".join(str(p.parent) for p in found)
            raise UserError(f"{path}: holds several data sets; name one, or join them: {sets}")
        if found:
            return found[0]
    raise UserError(f"{path}: not a VOC data set, as it has no Annotations folder")


def _files_by_id(folder: Path, wanted: Callable[[Path], bool]) -> dict[str, list[Path]]:
    files = defaultdict(list)
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        if wanted(path) and not any(part.startswith(".") for part in relative.parts):
            files[relative.with_suffix("").as_posix()].append(path)
    return dict(files)


class VOCFolder:
    """A data set on disk. With no split lists, it has the one split `all`."""

    def __init__(self, path: str | Path) -> None:
        annotations = _find_annotations(Path(path).expanduser())
        self.root = annotations.parent
        self.xml = _files_by_id(annotations, lambda file: file.suffix.lower() == ".xml")
        if not self.xml:
            raise UserError(f"{annotations}: holds no XML files")
        self.image_folder = _child(self.root, "jpegimages", "images") or self.root / "JPEGImages"
        self.images = _files_by_id(self.image_folder, is_image)

        lists = _child(self.root, "imagesets")
        lists = lists and (_child(lists, "main") or lists)
        files = sorted(lists.glob("[!.]*.txt")) if lists else []
        self.lists = {file.stem: file for file in files if read_text(file).strip()}
        self.repairs = Repairs()

    @property
    def splits(self) -> list[str]:
        """Their names, without the devkit's lists for single classes, such as cat_train."""
        per_class = tuple(f"_{name}" for name in self.lists)
        return [name for name in self.lists if not name.endswith(per_class)] or ["all"]

    def label_names(self) -> tuple[str, ...]:
        """The classes of all the splits."""
        roots = (_parse(files[0]) for files in self.xml.values())
        names = (_text(item, "name") for root in roots for item in root.iterfind("{*}object"))
        return class_order(name for name in names if name)

    def read(self, split: str) -> Index:
        index = build_index(map(self._annotation, self._ids(split)), self.repairs)
        self.repairs.report()
        return index

    def contains(self, split: str, other: str) -> bool:
        """Whether one split has all of another's pictures, as trainval has val's."""
        return set(self._ids(split)) >= set(self._ids(other))

    def _ids(self, split: str) -> Iterable[str]:
        if split == "all" and split not in self.lists:
            return self.xml
        if split not in self.lists:
            raise UserError(f"{self.root}: has no split {split!r}, only {', '.join(self.splits)}")

        ids = []
        for line in filter(None, map(str.strip, read_text(self.lists[split]).splitlines())):
            # A line may carry the devkit's second column, or be the picture's file name.
            entry = line if line in self.xml else re.sub(r"\s+(-1|0|1)$", "", line)
            ids.append(entry if entry in self.xml else PureWindowsPath(entry).stem)
            if ids[-1] not in self.xml:
                raise UserError(f"{self.lists[split]}: lists {line!r}, which has no XML file")
        return dict.fromkeys(ids)

    def _annotation(self, image_id: str) -> Annotation:
        source = self.xml[image_id][0]
        root = _parse(source)
        objects = root.findall("{*}object")  # direct children, which leaves out a person's parts
        names = [_text(item, "name") for item in objects]
        if not all(names):
            raise UserError(f"{source}: an object has no <name>")
        flags = [_text(item, "difficult").lower() for item in objects]
        if unknown := set(flags) - FLAGS.keys():
            raise UserError(f"{source}: <difficult> is {min(unknown)!r}, not 0 or 1")

        numbers = [[_corner(item, tag, source) for tag in CORNERS] for item in objects]
        corners = np.array(numbers).reshape(-1, 2, 2)
        swapped = (corners[:, 0] > corners[:, 1]).any(1)
        self.repairs.count("box(es) with swapped corners were put right", source, swapped.sum())
        boxes = from_voc_pixels(np.sort(corners, 1).reshape(-1, 4))
        boxes[(corners[:, 0] == corners[:, 1]).any(1)] = 0  # a stray click, not a box

        height, width = (_number(_text(root, "size", tag)) for tag in ("height", "width"))
        size = (height, width) if height > 0 and width > 0 else None
        image = self._image(image_id, PureWindowsPath(_text(root, "filename")))
        return Annotation(source, image, size, names, boxes, [FLAGS[flag] for flag in flags])

    def _image(self, image_id: str, stated: PureWindowsPath) -> Path:
        """The picture named like the XML file. <filename> is often stale, so it comes second."""
        found = self.images.get(image_id, [])
        if not found and stated.stem not in self.xml:
            found = self.images.get(stated.stem, [])
        if len(found) > 1:
            found = [path for path in found if path.name == stated.name] or found
        if len(found) > 1:
            raise UserError(f"{self.xml[image_id][0]}: could label {found[0]} or {found[1]}")
        return found[0] if found else self.image_folder / f"{image_id}.jpg"


def _parse(source: Path) -> Element:
    try:
        root = ElementTree.fromstring(source.read_bytes().lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{source}: broken XML: {first_line(error)}") from None
    if root.tag.rpartition("}")[2].lower() != "annotation":
        raise UserError(f"{source}: not a VOC annotation: it holds <{root.tag}>, not <annotation>")
    return root


def _text(element: Element, *tags: str) -> str:
    return " ".join(element.findtext("/".join(f"{{*}}{tag}" for tag in tags), "").split())


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _corner(item: Element, tag: str, source: Path) -> float:
    text = _text(item, "bndbox", tag)
    if not math.isfinite(value := _number(text)):
        problem = f"is {text!r}, not a number" if text else "is missing"
        raise UserError(f"{source}: <{tag}> of a {_text(item, 'name')!r} {problem}")
    return value


def write_annotation(annotation: Annotation) -> None:
    """Save one picture's labels as the XML file `annotation.source`."""
    root = Element("annotation")
    SubElement(root, "filename").text = annotation.image.name
    if annotation.size:
        size = SubElement(root, "size")
        for tag, value in zip(("height", "width"), annotation.size, strict=True):
            SubElement(size, tag).text = f"{value:.0f}"
    objects = zip(annotation.names, annotation.boxes + ORIGIN, annotation.difficult, strict=True)
    for name, corners, difficult in objects:
        item = SubElement(root, "object")
        SubElement(item, "name").text = name
        SubElement(item, "difficult").text = str(int(difficult))
        box = SubElement(item, "bndbox")
        for tag, value in zip(CORNERS, corners, strict=True):
            SubElement(box, tag).text = f"{value:.8g}"
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(annotation.source, encoding="utf-8")
