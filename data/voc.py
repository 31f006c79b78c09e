"""PASCAL VOC: an XML file for each picture, with splits from ImageSets/ or from folders' names."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from data.annotations import SWAPPED, Annotation, Box, rotated, stated_size
from data.listing import Listing, parts_of, stem_of, telling
from data.problems import Problems
from data.source import Source
from data.splits import role_of
from utils.files import read_bytes, read_lines
from utils.images import copy_image, is_image
from utils.labels import clean_name
from utils.messages import FileError, first_line

CORNERS = ("xmin", "ymin", "xmax", "ymax")
FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}
MAX_XML_BYTES = 8 * 2**20
MAX_XML_DEPTH = 32
# VOC counts pixels from 1 and includes the last one. No other file knows that.
ORIGIN = np.array([1, 1, 0, 0])


def from_voc_pixels(corners: np.ndarray) -> np.ndarray:
    return corners - ORIGIN


def to_voc_pixels(corners: np.ndarray) -> np.ndarray:
    return corners + ORIGIN


def _is_foreign(xml: str) -> bool:
    """Well begun as some other kind of XML. A damaged file is ours, to be reported."""
    with open(xml, "rb") as file:
        tag = re.search(
            rb"<([A-Za-z_][\w:.-]*)[\s>/]", re.sub(rb"(?s)<!--.*?(-->|$)", b"", file.read(4096))
        )
    return tag is not None and tag[1].rpartition(b":")[2].lower() != b"annotation"


class VOCSource(Source):
    format = "voc"

    @staticmethod
    def find(listing: Listing) -> list[str]:
        files = listing.ending(".xml")
        return files if any(not _is_foreign(file) for file in files) else []

    def __init__(self, path: str, files: list[str], listing: Listing, problems: Problems) -> None:
        self.listing = listing
        self.xml: dict[str, list[str]] = defaultdict(list)  # by stem
        for file in files:
            self.xml[os.path.basename(file)[:-4]].append(file)
            if listing.place(file):  # and by folder/stem, as a video's frames are listed
                self.xml[f"{listing.place(file)[-1]}/{os.path.basename(file)[:-4]}"].append(file)
        self.folders = listing.by_split(files)

        self.lists = {name: [file] for name, file in _split_lists(path, listing).items()}
        for name, (file,) in list(self.lists.items()):
            lines = read_lines(file)
            # VOC2012 lists its test pictures, but their labels were never published.
            if not lines or (name == "test" and not any(map(self._files, lines))):
                problems.note(file, "split list(s) with no labelled picture were passed over")
                del self.lists[name]
        # The devkit also has a list for each class, such as cat_train. Some keep only those.
        for split in {name.rpartition("_")[2] for name in self.lists} - self.lists.keys():
            parts = [files[0] for name, files in self.lists.items() if name.endswith(f"_{split}")]
            if role_of(split) and len(parts) > 1:
                self.lists[split] = parts
        per_class = tuple(f"_{name}" for name in self.lists)
        splits = sorted(name for name in self.lists if not name.endswith(per_class))
        super().__init__(path, splits or list(self.folders), problems)

        lines = [
            line for split in splits for file in self.lists[split] for line in read_lines(file)
        ]
        if splits and (unlisted := sorted(set(files).difference(*map(self._files, lines)))):
            problems.note(
                unlisted[0], "XML file(s), this the first, are in no split", len(unlisted)
            )

    def own_split(self, split: str) -> str | None:
        return split if split in self.lists else super().own_split(split)

    def annotations(self, split: str) -> Iterator[Annotation]:
        listed = split in self.lists
        labelled = set()
        for file in self._listed(self.lists[split]) if listed else self.folders[split]:
            with self.problems.collecting():
                if not listed and _is_foreign(file):
                    self.problems.note(file, "XML file(s) of another kind were passed over")
                    continue
                annotation = self._annotation(file, split)
                labelled.add(annotation.image)
                yield annotation

        for picture in [] if listed else self.listing.pictures:
            if picture not in labelled and split in ("all", self.listing.split_of(picture)):
                self.problems.note(picture, "picture(s) with no XML file were passed over")

    def _files(self, line: str) -> list[str]:
        """For a line of a split list, which may have the devkit's second column, or be a path."""
        entry = line if line in self.xml else re.sub(r"\s+(-1|0|1)$", "", line)
        *folders, name = parts_of(entry) or [""]
        stem = name if name in self.xml else stem_of(name).removesuffix(".xml")
        place = telling(folders)
        found = (place and self.xml.get(f"{place[-1]}/{stem}")) or self.xml.get(stem, [])
        if len(found) > 1:
            found = [f for f in found if self.listing.place(f)[-len(place) :] == place] or found
        return found

    def _listed(self, split_lists: list[str]) -> list[str]:
        files = []
        for split_list in split_lists:
            for line in read_lines(split_list):
                if len(found := self._files(line)) == 1:
                    files += found
                else:
                    why = f"could be {found[0]} or {found[1]}" if found else "has no XML file"
                    self.problems.fail(FileError(split_list, f"lists {line!r}, which {why}"))
        return list(dict.fromkeys(files))

    def _annotation(self, source: str, split: str) -> Annotation:
        root = _parse(source)
        # Direct children only, which leaves out a person's parts.
        given = self.problems.each(partial(_box, source), root.iterfind("object"))
        boxes = [_in_continuous_pixels(box) for box in given]
        self.problems.note(source, SWAPPED, sum(_is_swapped(box) for box in given))
        size = stated_size(_text(root, "size", "height"), _text(root, "size", "width"))

        # <filename> is often stale, so the XML file's own name comes first.
        stem, stated = os.path.basename(source)[:-4], _text(root, "filename")
        name = parts_of(stated)[-1] if stem_of(stated) == stem else stem
        image = self.listing.find_picture(name, source, split)
        if not image and stated and stem_of(stated) not in self.xml:
            image = self.listing.find_picture(stated, source, split)
        folder = os.path.dirname(source).replace("Annotations", "JPEGImages")
        missing = os.path.join(folder, name if is_image(name) else f"{name}.jpg")
        return Annotation(source, image or missing, size, boxes)


def _split_lists(path: str, listing: Listing) -> dict[str, str]:
    folders: dict[str, dict[str, str]] = defaultdict(dict)
    for file in listing.ending(".txt"):
        folder = Path(file).parent
        sets = folder.parent if folder.name.lower() == "main" else folder
        if sets.name.lower() == "imagesets":
            folders[str(sets.parent)][Path(file).stem] = file
    if len(folders) > 1:
        raise FileError(
            path, f"holds several data sets; name one, or join them: {','.join(folders)}"
        )
    return next(iter(folders.values()), {})


def _parse(source: str) -> Element:
    content = read_bytes(source, MAX_XML_BYTES).lstrip()
    if b"<!ENTITY" in content.replace(b"\0", b""):
        raise FileError(source, "defines XML entities, which can make a small file endless")
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise FileError(source, f"broken XML: {first_line(error)}") from None
    if root.tag.startswith("{"):
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
    if root.tag.lower() != "annotation":
        raise FileError(source, f"not a VOC annotation: it holds <{root.tag}>, not <annotation>")

    level = [root]
    for _ in range(MAX_XML_DEPTH):
        if not (level := [child for element in level for child in element]):
            return root
    raise FileError(source, f"nested over the limit of {MAX_XML_DEPTH} elements deep")


def _text(element: Element, tag: str, inner: str = "") -> str:
    found = element.find(tag)
    found = found.find(inner) if inner and found is not None else found
    return "" if found is None else (found.text or "").strip()


def _box(source: str, item: Element) -> Box:
    """Still in VOC's pixels."""
    name, difficult = clean_name(_text(item, "name")), _text(item, "difficult").lower()
    if not name:
        raise FileError(source, "an object has no <name>")
    if difficult not in FLAGS:
        raise FileError(source, f"<difficult> is {difficult!r}, not 0 or 1")

    corners = []
    for tag in CORNERS:
        text = _text(item, "bndbox", tag)
        try:
            corners.append(float(text))
        except ValueError:
            corners.append(math.nan)
        if not math.isfinite(corners[-1]):
            problem = f"is {text!r}, not a number" if text else "is missing"
            raise FileError(source, f"<{tag}> of a {name!r} {problem}")
    x1, y1, x2, y2 = corners
    degrees = item.findtext("attributes/attribute[name='rotation']/value", "").strip()
    box = Box(name, x1, y1, x2, y2, FLAGS[difficult])
    return rotated(box, float(degrees)) if re.fullmatch(r"-?\d+\.?\d*", degrees) else box


def _is_swapped(box: Box) -> bool:
    # A box that is under a pixel wide starts after its end too, but by less than 1.
    return box.x1 - box.x2 >= 1 or box.y1 - box.y2 >= 1


def _in_continuous_pixels(box: Box) -> Box:
    if box.x1 == box.x2 or box.y1 == box.y2:  # a stray click
        return Box(box.name, 0, 0, 0, 0)
    x1, x2 = (box.x2, box.x1) if box.x1 - box.x2 >= 1 else (box.x1, box.x2)
    y1, y2 = (box.y2, box.y1) if box.y1 - box.y2 >= 1 else (box.y1, box.y2)
    return Box(box.name, x1 - 1, y1 - 1, x2, y2, box.difficult)


def write_xml(annotation: Annotation, filename: str, path: Path) -> None:
    root = Element("annotation")
    SubElement(root, "filename").text = filename
    size = SubElement(root, "size")
    for tag, side in zip(
        ("height", "width", "depth"), (*(annotation.size or (0, 0)), 3), strict=True
    ):
        SubElement(size, tag).text = f"{side:.0f}"
    for box in annotation.boxes:
        item = SubElement(root, "object")
        SubElement(item, "name").text = box.name
        SubElement(item, "difficult").text = str(int(box.difficult))
        corners = to_voc_pixels(np.array(box[1:5], float)).round(4)
        # A box of exactly one pixel would read back as a stray click.
        corners[:2] += 0.001 * (corners[:2] == corners[2:])
        bndbox = SubElement(item, "bndbox")
        for tag, value in zip(CORNERS, corners, strict=True):
            SubElement(bndbox, tag).text = f"{value:.10g}"
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(path, encoding="utf-8")


def write_voc(
    splits: Mapping[str, Mapping[str, Annotation]], classes: Mapping[str, int | str], out: Path
) -> None:
    """The devkit's layout."""
    for name in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (out / name).mkdir(parents=True)
    for split, pictures in splits.items():
        ids = "".join(f"{stem_of(filename)}\n" for filename in pictures)
        (out / f"ImageSets/Main/{split}.txt").write_text(ids, encoding="utf-8")
        for filename, annotation in pictures.items():
            copy_image(annotation.image, out / "JPEGImages" / filename)
            write_xml(annotation, filename, out / f"Annotations/{stem_of(filename)}.xml")
