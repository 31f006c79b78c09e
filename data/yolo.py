"""YOLO: a text file for each picture, with a row of `class x y width height` for each box.

Classes and splits come from a YAML file, or from classes.txt and the folders' names.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from data.annotations import Annotation, Box, are_shares
from data.listing import Listing, parts_of, stem_of
from data.problems import Problems
from data.source import Source
from data.splits import role_of, split_word, with_role
from utils.files import read_bytes, read_lines, read_text
from utils.folders import list_files
from utils.images import copy_image, is_image
from utils.labels import clean_name, name_key
from utils.messages import FileError

MAX_YAML_BYTES = 2**20
MAX_LABEL_BYTES = 8 * 2**20
EMPTY: tuple[object, ...] = ("", "~", "null", "None", [])
NO_LABEL = re.compile(r"(classes|labels|readme.*|license|train|val|valid|test)$")
UNLABELLED = "picture(s) with no label file count as background"


def _load_yaml(file: str) -> dict[str, Any]:
    try:
        # This loader keeps every value as text, so that classes called no or 007 stay so.
        content = yaml.load(read_bytes(file, MAX_YAML_BYTES), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise FileError(file, f"broken YAML: {' '.join(str(error).split())[:200]}") from None
    except RecursionError:
        raise FileError(file, "nested too deeply") from None
    return content if isinstance(content, dict) else {}


def _names_file(file: str) -> dict[int, str]:
    lines = read_text(file).rstrip().splitlines()
    return {number: line for number, line in enumerate(lines) if line.strip()}


def _yaml_names(names: Any, file: str) -> dict[int, str]:
    if isinstance(names, str) and (beside := Path(file).parent / names).is_file():
        return _names_file(str(beside))
    names = dict(enumerate(names)) if isinstance(names, list) else names
    entries = names.items() if isinstance(names, dict) else ()
    if not entries or not all(str(n).isdecimal() and isinstance(name, str) for n, name in entries):
        raise FileError(file, "`names` must list the classes, or map their numbers to them")
    return {int(number): name for number, name in entries}


def _inside(path: str, folder: str) -> bool:
    return Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder))


def _locate(entry: str, base: str, root: str) -> str | None:
    """A path from a YAML file, which may have been written on another computer.

    A copy beside the file wins over what `path` points at, which may be the copy's original.
    """
    parts, base = parts_of(entry), base.replace("\\", "/")
    written = os.path.join(root, base, entry.replace("\\", "/"))
    tails = [
        parts[start:]
        for start in range(len(parts))
        if len(parts) - start > 1 or (split_word(parts[-1]) and not is_image(parts[-1]))
    ]
    candidates = [written] * _inside(written, root) + [os.path.join(root, *parts), written]
    candidates += [os.path.join(root, *tail) for tail in tails]
    candidates += [
        os.path.join(root, above, *parts_of(base)[-1:], *parts) for above in ("", "..", "datasets")
    ]
    return next((os.path.normpath(c) for c in candidates if os.path.exists(c)), None)


class YOLOSource(Source):
    format = "yolo"

    @staticmethod
    def find(listing: Listing) -> list[str]:
        def has_names(file: str) -> bool:
            with open(file, "rb") as raw:
                head = raw.read(MAX_YAML_BYTES).replace(b"\0", b"")
            return bool(re.search(rb"(^|[\r\n{,])\W{0,9}names\W{0,9}:", head))

        lists = listing.ending("classes.txt", ".names", "_darknet.labels")
        return [file for file in listing.ending(".yaml", ".yml") if has_names(file)] or lists

    def __init__(self, path: str, files: list[str], listing: Listing, problems: Problems) -> None:
        self.keypoints, self.pictures = False, {}
        if files[0].lower().endswith((".yaml", ".yml")):
            if len(files) > 1:
                raise FileError(path, f"has several YAML files; name one: {', '.join(files)}")
            settings = _load_yaml(files[0])
            names = _yaml_names(settings.get("names"), files[0])
            self.keypoints = "kpt_shape" in settings
            self.pictures = _yaml_splits(settings, files[0], problems)
        else:
            names = _names_file(files[0])
            if other := next((file for file in files if _names_file(file) != names), None):
                raise FileError(other, f"lists other classes than {files[0]}")
        self.names = {n: clean_name(name) for n, name in sorted(names.items()) if clean_name(name)}
        if not self.names:
            raise FileError(files[0], "names no classes")
        self.pictures = self.pictures or _listed_splits(listing, problems)
        self.pictures = self.pictures or listing.by_split(listing.pictures)
        if not self.pictures:
            raise FileError(files[0], "has no pictures beside it, and names none that exist")
        self.labels = listing.near(".txt")
        pictured = set(map(listing.key, listing.pictures))
        self.unpictured = [
            file
            for key, (file, *_) in self.labels.items()
            if key not in pictured and not NO_LABEL.match(key[-1])
        ]
        self.listing = listing
        super().__init__(path, list(self.pictures), problems)

    def order_classes(self, names: Iterable[str]) -> tuple[str, ...]:
        spellings = {name_key(name): name for name in reversed(self.names.values())}
        return tuple(dict.fromkeys(spellings[name_key(name)] for name in self.names.values()))

    def annotations(self, split: str) -> Iterator[Annotation]:
        sources = [self._label_file(picture) for picture in self.pictures[split]]
        for picture, source in zip(self.pictures[split], sources, strict=True):
            with self.problems.collecting():
                if not source:
                    self.problems.note(picture, UNLABELLED)
                lines = read_text(source, MAX_LABEL_BYTES).splitlines() if source else []
                rows = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
                boxes = self.problems.each(partial(self._box, source), rows)
                yield Annotation(source or picture, picture, None, boxes, relative=True)

        folders = set(map(os.path.abspath, {os.path.dirname(s) for s in sources if s}))
        for file in self.unpictured:
            if os.path.abspath(os.path.dirname(file)) in folders:
                self.problems.note(file, "label file(s) with no picture were passed over")

    def _label_file(self, picture: str) -> str:
        beside = picture.rpartition(".")[0] + ".txt"
        before, images, after = (os.sep + beside).rpartition(f"{os.sep}images{os.sep}")
        usual = f"{before}{os.sep}labels{os.sep}{after}"[1:] if images else beside
        candidates = (usual, beside, *self.labels.get(self.listing.key(picture), ()))
        return next(filter(os.path.isfile, candidates), "")

    def _box(self, source: str, numbered: tuple[int, str]) -> Box:
        line, row = numbered
        try:
            number, *values = map(float, row.split())
        except ValueError:
            raise FileError(source, f"line {line} is not all numbers: {row[:60]!r}") from None
        if number not in self.names:
            cause = (
                f"line {line} has class {number:g}, which has no name among the {len(self.names)}"
            )
            raise FileError(source, cause)

        if len(values) == 4 or (self.keypoints and len(values) > 4):
            x, y, width, height = values = values[:4]
            corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        elif len(values) >= 6 and len(values) % 2 == 0:
            corners = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
        else:
            raise FileError(source, f"line {line} has {len(values) + 1} numbers: no box or polygon")
        if not are_shares(values):
            raise FileError(source, f"line {line} is not in shares of the picture, from 0 to 1")
        return Box(self.names[int(number)], *corners)


def _listed_splits(listing: Listing, problems: Problems) -> dict[str, list[str]]:
    """darknet's: train.txt and its like, with a picture's path on each line."""
    lists = [
        file for file in listing.ending(".txt") if split_word(Path(file).stem) == Path(file).stem
    ]
    lists = [file for file in lists if any(map(is_image, read_lines(file)[:1]))]
    settings = {Path(file).stem: os.path.relpath(file, listing.root) for file in lists}
    return _yaml_splits(settings, os.path.join(listing.root, "train.txt"), problems)


def _yaml_splits(settings: dict[str, Any], file: str, problems: Problems) -> dict[str, list[str]]:
    root, base = os.path.dirname(file) or ".", settings.get("path")
    base = base if isinstance(base, str) and base not in EMPTY else ""
    splits: dict[str, list[str]] = {}
    entries: dict[str, list[str]] = {}
    train = settings.get("train")
    train_is_inside = (
        isinstance(train, str)
        and train.startswith("..")
        and _inside(_locate(train, base, root) or "..", root)
    )
    for split, value in settings.items():
        if value in EMPTY or not (role_of(split) or value == f"images/{split}"):
            continue
        own = value.removeprefix("images/") if isinstance(value, str) else split
        if own != split and settings.get(own) == value and role_of(own) == split:
            continue  # `val: images/valid` beside `valid: images/valid` is one split
        for entry in value if isinstance(value, list) else [value]:
            if not isinstance(entry, str):
                raise FileError(file, f"`{split}` must be a path or a list of paths")
            found = _locate(entry, base, root)
            if found and (entries.setdefault(found, parts_of(entry)) != parts_of(entry)):
                found = None  # a guess has landed on another split's folder
            if found and entry.startswith("..") and train_is_inside and not _inside(found, root):
                found = None  # Roboflow's ../ means the export itself, and not its neighbours
            if not found and role_of(split) == "train":
                raise FileError(file, f"`{split}` is {entry}, which is not there")
            if not found:  # Roboflow names all three splits, whether or not it made them
                problems.note(file, f"path(s) of `{split}` are not there, and were passed over")
            elif os.path.isdir(found):
                splits.setdefault(split, []).extend(filter(is_image, list_files(found)))
            else:
                lines = read_lines(found)
                folder = os.path.dirname(found) or "."
                paths = (
                    _locate(line, "", folder) or _locate(line, base, root) or line for line in lines
                )
                splits.setdefault(split, []).extend(paths)
    return {split: pictures for split, pictures in splits.items() if pictures}


def _row(box: Box, number: int, height: float, width: float) -> str:
    x, y = (box.x1 + box.x2) / 2 / width, (box.y1 + box.y2) / 2 / height
    shares = (x, y, (box.x2 - box.x1) / width, (box.y2 - box.y1) / height)
    return " ".join([str(number), *(f"{share:.9f}" for share in shares)]) + "\n"


def write_yolo(
    splits: Mapping[str, Mapping[str, Annotation]], classes: Mapping[str, int | str], out: Path
) -> None:
    """Ultralytics' layout. Its keys for splits are train, val and test, and others are kept."""
    numbers = {name: number for number, name in enumerate(classes)}
    for split, pictures in splits.items():
        for kind in ("images", "labels"):
            (out / kind / split).mkdir(parents=True)
        for filename, (_, image, size, boxes, _, _) in pictures.items():
            copy_image(image, out / "images" / split / filename)
            rows = "".join(_row(box, numbers[box.name], *(size or (1, 1))) for box in boxes)
            (out / "labels" / split / f"{stem_of(filename)}.txt").write_text(rows)

    settings: dict[str, Any] = {split: f"images/{split}" for split in splits}
    for role in ("train", "val", "test"):
        if own := with_role(splits, role):
            settings[role] = f"images/{own}"
    settings["names"] = dict(enumerate(classes))
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    (out / "data.yaml").write_text(text, encoding="utf-8")
