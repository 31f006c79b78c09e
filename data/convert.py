"""Writing a data set in another format."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from data.annotations import Annotation, annotations_of
from data.formats import WRITERS, open_source
from data.index import Index
from data.listing import stem_of
from data.problems import Problems
from data.sources import Sources
from data.splits import with_role
from utils.files import UniqueNames, atomic_folder, safe_name
from utils.images import IMAGE_SUFFIXES, open_image, read_header
from utils.labels import name_key
from utils.messages import UserError, log


def write_converted(sources: Sources, target: str, out: Path) -> None:
    """`out` appears whole or not at all."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"--out={out} exists and is not an empty folder; name another")
    indexes = {safe_name(name): sources.read(name) for name in sources.splits}
    sources.refuse_to_write_in(out)
    label_names = sources.label_names(list(indexes.values()))
    indexes = {name: index.relabel(label_names) for name, index in indexes.items()}
    for index in indexes.values():
        sources.checker.digests(index)
    sources.problems.settle()

    with atomic_folder(out) as partial:
        WRITERS[target](_named(indexes, sources), _category_ids(label_names, sources), partial)
        written = open_source(str(partial), Problems()).splits
    for loss in _losses(indexes, target, written):
        log.warning(loss)
    if any(source.format in ("coco", "yolo") for source in sources.all):
        log.info("Only boxes are converted: any outlines and keypoints stay behind")
    counts = ", ".join(f"{name} {len(index)}" for name, index in indexes.items())
    log.info(f"Wrote {out}. Pictures: {counts}")


def _category_ids(label_names: Sequence[str], sources: Sources) -> dict[str, int | str]:
    """A COCO data set's own where one set of them serves for all its classes, and else 1 up."""
    source, *others = sources.all
    own: dict[str, int | str] = {}
    for split in [] if others else source.splits:
        own |= {name_key(name): number for number, name in source.categories(split).items()}
    numbers = [own.get(name_key(name), "") for name in label_names]
    usable = "" not in numbers and len(set(numbers)) == len(numbers)
    return dict(zip(label_names, numbers if usable else range(1, len(numbers) + 1), strict=True))


def _named(indexes: Mapping[str, Index], sources: Sources) -> dict[str, dict[str, Annotation]]:
    """Each split's pictures under safe file names. Splits that share a picture share its name."""
    names: dict[object, str] = {}
    stems, renamed = UniqueNames(), []
    splits: dict[str, dict[str, Annotation]] = {split: {} for split in indexes}
    for split, index in indexes.items():
        seen: Counter[object] = Counter()
        digests = sources.checker.digests(index)
        for annotation, digest in zip(annotations_of(index), digests, strict=True):
            original = stem_of(str(annotation.image))
            picture = (original, digest, hash(tuple(annotation.boxes)))
            seen[picture] += 1
            if (key := (picture, seen[picture])) not in names:
                stem = stems.claim(safe_name(original))
                names[key] = stem + _suffix(annotation)
                renamed += [f"{original} to {stem}"] * (stem != original)
            splits[split][names[key]] = annotation
    if renamed:
        log.warning(f"{len(renamed)} name(s) clashed or suit no file, and changed: {renamed[0]}")
    return splits


def _suffix(annotation: Annotation) -> str:
    if (suffix := os.path.splitext(str(annotation.image))[1]).lower() in IMAGE_SUFFIXES:
        return suffix
    with open_image(annotation.image) as image:
        return suffix if (suffix := f".{image.format}".lower()) in IMAGE_SUFFIXES[3:] else ".jpg"


def _has_own_areas(index: Index) -> bool:
    return not np.allclose(index.areas, (index.boxes[:, 2:] - index.boxes[:, :2]).prod(1), 0.05, 1)


def _losses(indexes: Mapping[str, Index], target: str, written: list[str]) -> Iterator[str]:
    """What the target could not hold."""
    parts = indexes.values()
    if target == "yolo" and any(index.difficult.any() for index in parts):
        yield "YOLO has no difficult or crowd flag: those boxes became ordinary ones"
    if target == "yolo" and not all(with_role(indexes, role) for role in ("train", "val")):
        yield "The data lacks a train or a val split, which Ultralytics needs in data.yaml"
    if target in ("voc", "yolo") and any(_has_own_areas(index) for index in parts):
        yield "The objects' own areas are lost, so COCO's size classes will go by their boxes"
    if target == "voc" and any(index.crowd.any() for index in parts):
        yield "VOC has no crowd flag: those boxes became difficult ones"

    used = {index.label_names[label] for index in parts for label in np.unique(index.labels)}
    unused = sorted({name for index in parts for name in index.label_names} - used)
    if unused and target == "voc":
        yield f"VOC has no list of classes, so those with no boxes are gone: {', '.join(unused)}"
    if lost := [name for name in indexes if name not in written]:
        yield f"The splits {', '.join(lost)} will be read back among {', '.join(written)}"
    if any(read_header(file)[2] in range(2, 9) for index in parts for file in index.files()):
        yield "Some pictures have an EXIF rotation: their boxes are for a tool that applies it"
