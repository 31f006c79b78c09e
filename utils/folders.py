"""Listing the files under a user's folder."""

import os
import re

from utils.messages import FileError

MAX_DEPTH = 12
MAX_FILES = 10_000_000
# VOC's and COCO's masks are pictures with the same names as the photographs.
SKIPPED = re.compile(
    r"\.|__macosx$|segmentation(class|object)\w*$|(panoptic|stuff)_\w+\d{4}\w*$", re.I
)


def _walk(folder: str, above: frozenset[str], found: list[str]) -> None:
    if (real := os.path.realpath(folder)) in above:  # a link back up
        return
    if len(above) > MAX_DEPTH or len(found) > MAX_FILES:
        limit = f"{MAX_DEPTH} folders deep" if len(above) > MAX_DEPTH else f"{MAX_FILES:,} files"
        raise FileError(folder, f"over the limit of {limit}; name a folder further down")
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if SKIPPED.match(entry.name):
            continue
        if not entry.is_dir():
            found.append(entry.path)
        elif os.access(entry.path, os.R_OK):  # not lost+found
            _walk(entry.path, above | {real}, found)


def list_files(folder: str) -> list[str]:
    """In order, at any depth, without hidden ones. Paths are plain strings, which are quick."""
    found: list[str] = []
    _walk(folder, frozenset(), found)
    return found
