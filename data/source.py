"""A data set on disk. Each format says which splits it has, and yields their annotations."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from data.annotations import Annotation, build_index
from data.index import Index
from data.listing import KIND_FOLDER, stem_of
from data.problems import Problems
from data.splits import MADE, MADE_SHARES, made_role, role_of, with_role
from utils.labels import class_order
from utils.messages import FileError


def _is_generic(folder: str) -> bool:
    return bool(KIND_FOLDER.fullmatch(folder) or role_of(folder))


class Source(ABC):
    """Reading never stops at a bad file: it goes into `problems`, for the caller to settle."""

    format: ClassVar[str]

    def __init__(self, path: str, splits: Sequence[str], problems: Problems) -> None:
        self.path, self.splits, self.problems = path, list(splits), problems
        self._indexes: dict[str, Index] = {}

    @abstractmethod
    def annotations(self, split: str) -> Iterable[Annotation]: ...

    def order_classes(self, names: Iterable[str]) -> tuple[str, ...]:
        return class_order(names)

    def label_names(self) -> tuple[str, ...]:
        """The classes of all the splits."""
        return self.order_classes(n for split in self.splits for n in self.read(split).label_names)

    def categories(self, split: str) -> dict[int | str, str]:
        """The class of each COCO category id: by default as `convert` numbers them."""
        return dict(enumerate(self.label_names(), 1))

    def own_split(self, split: str) -> str | None:
        """The data set's name for a split: valid, say, for val."""
        if split in self.splits:
            return split
        return with_role(self.splits, split) if split == role_of(split) != "" else None

    def read(self, split: str) -> Index:
        """One of its own splits or, if it has but one, a part made from that."""
        if own := self.own_split(split):
            if own not in self._indexes:
                self._indexes[own] = self._index(own)
            return self._indexes[own]

        role = split.removeprefix(MADE)
        if len(self.splits) > 1 or role not in MADE_SHARES:
            raise FileError(self.path, f"has no split {split!r}, only {', '.join(self.splits)}")
        whole = self.read(self.splits[0])
        roles = np.array([made_role(stem_of(path)) for path in whole.images.tolist()], str)
        if not (roles[whole.owners] == "train").any():  # too few to spare any
            roles = np.full(len(whole), "train")
        return whole.select(roles == role)

    def folders_in_use(self) -> set[Path]:
        """The data's folder. For data named by a file, those around the pictures read so far."""
        if os.path.isdir(self.path):
            return {Path(self.path).resolve()}
        paths = (path for index in self._indexes.values() for path in index.images.tolist())
        limit, folders = Path(self.path).resolve().parent, set()
        for folder in (Path(name).resolve() for name in set(map(os.path.dirname, paths))):
            # Up through images/ and train/, to the folder that holds the labels too.
            while folder.is_relative_to(limit) and folder != limit and _is_generic(folder.name):
                folder = folder.parent
            folders.add(folder)
        return folders

    def _index(self, split: str) -> Index:
        def until_unreadable() -> Iterator[Annotation]:
            with self.problems.collecting():
                yield from self.annotations(split)

        index = build_index(until_unreadable(), self.problems)
        for image, times in Counter(index.images[index.spans[:, 0] == 0].tolist()).items():
            self.problems.note(image, "repeated listing(s) of a picture in one split", times - 1)
        return index
