"""The formats, and telling from a path which of them it holds."""

import os

from data.coco import COCOSource, write_coco
from data.listing import KIND_FOLDER, Listing
from data.problems import Problems
from data.source import Source
from data.tfrecord import FILE_NAME, TFRecordSource, write_tfrecord
from data.voc import VOCSource, write_voc
from data.yolo import YOLOSource, write_yolo
from utils.images import is_image
from utils.messages import FileError

# Where a folder holds several, the earlier is the likelier original.
READERS = (VOCSource, COCOSource, YOLOSource, TFRecordSource)
WRITERS = {"voc": write_voc, "coco": write_coco, "yolo": write_yolo, "tfrecord": write_tfrecord}
SUFFIXES = {
    ".json": COCOSource,
    **dict.fromkeys((".yaml", ".yml", ".txt", ".names", ".labels"), YOLOSource),
}


def _listing(folder: str) -> Listing:
    """The folder's files. If it is annotations/ or the like, its neighbours' too."""
    listing = Listing(folder)
    if listing.pictures or not KIND_FOLDER.fullmatch(os.path.basename(os.path.abspath(folder))):
        return listing
    around = Listing(os.path.normpath(os.path.join(folder, "..")))
    around.files = listing.files + [f for f in around.files if is_image(f) or "ImageSets" in f]
    return around


def open_source(path: str, problems: Problems) -> Source:
    """A folder, or the one file that describes a data set."""
    path = os.path.normpath(os.path.expanduser(path))
    if os.path.isfile(path):
        reader = (
            TFRecordSource
            if FILE_NAME.search(path)
            else SUFFIXES.get(os.path.splitext(path)[1].lower())
        )
        if not reader:
            raise FileError(path, "not a folder, nor a COCO, YOLO or TFRecord file")
        folder = os.path.dirname(path) or "."
        return reader(
            path, [os.path.join(folder, os.path.basename(path))], _listing(folder), problems
        )
    if not os.path.isdir(path):
        raise FileError(path, "no such folder or file")

    listing = _listing(path)
    found = [(reader, files) for reader in READERS if (files := reader.find(listing))]
    if not found:
        raise FileError(
            path, "has no VOC XML, COCO JSON, YOLO YAML or classes.txt, and no TFRecord files"
        )
    (reader, files), *others = found
    for other, (file, *_) in others:
        if not file.endswith("classes.txt"):  # labelImg leaves one beside its XML
            kind = (
                f"{other.format} file(s) were passed over for {reader.format}; name one to use it"
            )
            problems.note(file, kind)
    return reader(path, files, listing, problems)
