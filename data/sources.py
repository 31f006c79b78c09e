"""What `--data` names, read for training or for scoring."""

import os
from collections.abc import Callable, Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import numpy as np

from config import Metric
from data.demo import demo_folder
from data.download import ARCHIVES, download_voc
from data.formats import open_source
from data.index import Index, join
from data.pictures import PictureChecker
from data.problems import Problems
from data.source import Source
from data.splits import MADE, choose_splits, role_of
from utils.labels import class_order
from utils.messages import FileError, UserError


class TrainingData(NamedTuple):
    """The three splits share one list of class names."""

    train: Index
    val: Index | None  # only pictures that are in neither of the others
    test: Index | None
    train_name: str
    made: bool  # whether any of them was made here, for want of the data's own


class Split(NamedTuple):
    name: str
    pictures: Index
    format: str
    categories: Callable[[], dict[int | str, str]]  # the class of each COCO category id


def _built_in(name: str) -> str:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "frcnn"
    return str(demo_folder(cache) if name == "demo" else download_voc(name, cache))


def _unused(splits: Sequence[str], roles: dict[str, str]) -> list[str]:
    """Not trainval or its train, where the other one is used."""
    pair = {"train", "trainval"}
    other = pair - {role_of(roles.get("train", ""))}
    spare = [s for s in splits if s not in roles.values() and role_of(s) not in other]
    return spare if len(splits) > 1 else []


class Sources:
    """A path, the name of a built-in data set, or several of them with commas between."""

    def __init__(self, data: str | None) -> None:
        """None is the built-in demo, whatever a folder of that name may hold."""
        self.data, self.problems = data or "demo", Problems()
        self.checker = PictureChecker(self.problems)
        data = data or _built_in("demo")
        names = [data] if os.path.exists(data) else filter(None, map(str.strip, data.split(",")))
        self.all = [self._open(name) for name in names]
        if not self.all:
            raise UserError(f"--data={data} names no data set")

    def _open(self, name: str) -> Source:
        try:
            return open_source(name, self.problems)
        except FileError as error:
            # A built-in name yields only to a data set of that name, not to any folder called demo.
            if name not in ("demo", *ARCHIVES) or error.file != name:
                raise
        return open_source(_built_in(name), self.problems)

    @property
    def default_metric(self) -> Metric:
        return "coco" if all(source.format == "coco" for source in self.all) else "voc07"

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(split for source in self.all for split in source.splits))

    def label_names(self, indexes: Sequence[Index]) -> tuple[str, ...]:
        order = self.all[0].order_classes if len(self.all) == 1 else class_order
        return order(name for index in indexes for name in index.label_names)

    def read(self, split: str) -> Index:
        """A split, from each data set that has it. Problems are left to be settled."""
        having = [source for source in self.all if source.own_split(split)] or self.all
        parts = [source.read(split) for source in having]
        return join(parts, self.label_names(parts))

    def for_scoring(self, split: str, count: int | None = None, decode: bool = False) -> Split:
        """With `decode`, the first `count` pictures must be there and whole."""
        index = self.read(split)
        if decode:
            self.checker.digests(index.head(count))
        self.problems.settle()
        if not len(index):
            raise UserError(f"{self.data}: the split {split!r} has no pictures")
        if len(self.all) == 1:
            return Split(split, index, self.all[0].format, lambda: self.all[0].categories(split))
        return Split(split, index, "joined", lambda: dict(enumerate(index.label_names, 1)))

    def for_training(self, test_num: int | None = None) -> TrainingData:
        """Everything that would stop a run is found now, every picture's decoding included."""
        data = self.plan_training(test_num)
        self.problems.settle()
        return data

    def plan_training(self, test_num: int | None = None) -> TrainingData:
        """As `for_training`, but problems are left to be settled."""
        parts: dict[str, list[Index]] = {"train": [], "val": [], "test": []}
        plans = list(zip(self.all, choose_splits([s.splits for s in self.all]), strict=True))
        if not any("train" in roles for _, roles in plans):
            self.problems.fail(
                FileError(self.data, f"has no train split, only {', '.join(self.splits)}")
            )
            plans = [(source, {"train": source.splits[0]}) for source in self.all]
        for source, roles in plans:
            for role, split in roles.items():
                parts[role].append(source.read(split))
            for split in _unused(source.splits, roles):
                self.problems.note(source.path, f"split, {split!r}, has no role in training")

        names = self.label_names([index for indexes in parts.values() for index in indexes])
        train = join(parts["train"], names)
        val, test = (join(parts[role], names) if parts[role] else None for role in ("val", "test"))
        if train.difficult.all() and not self.problems.errors:
            self.problems.fail(
                FileError(self.data, "the training split has no boxes to learn from")
            )

        trained = self.checker.digests(train)
        if test:
            self._shared(
                test, trained, "test picture(s) are trained on too, which flatters the mAP"
            )
        if val and any(role_of(roles.get("train", "")) == "trainval" for _, roles in plans):
            val = val.select(~np.isin(self.checker.digests(val), trained))  # as its name says
        if val:
            seen = np.concatenate([trained, self.checker.digests(test)]) if test else trained
            kind = "validation picture(s) are in another split too, and were left out"
            val = val.select(~self._shared(val, seen, kind))

        chosen = [
            f"{roles['train']} of {source.path}" for source, roles in plans if "train" in roles
        ]
        made = any(name.startswith(MADE) for name in chosen)
        return TrainingData(
            train,
            self._scorable(val, test_num),
            self._scorable(test, test_num),
            " and ".join(chosen),
            made,
        )

    def facts(self, data: TrainingData) -> dict[str, object]:
        """What tells this data from any other, wherever it lies."""
        facts: dict[str, object] = {"classes": list(data.train.label_names)}
        for role, index in zip(("training", "validation", "test"), data[:3], strict=True):
            facts[f"{role} pictures"] = len(index or ())
            if index:
                boxes = b"".join(column.tobytes() for column in index.truth())
                facts[f"{role} pictures' files"] = sha256(self.checker.digests(index)).digest()
                facts[f"{role} boxes"] = sha256(boxes).digest()
        return facts

    def _shared(self, index: Index, digests: np.ndarray, kind: str) -> np.ndarray:
        own = self.checker.digests(index)
        shared = np.isin(own, digests) & (own != b"")
        for image in index.images[shared]:
            self.problems.note(image, kind)
        return shared

    def _scorable(self, index: Index | None, count: int | None) -> Index | None:
        if index and index.head(count).difficult.all():
            self.problems.note(index.images[0], "split(s) with no boxes to find are not scored")
            return None
        return index or None

    def refuse_to_write_in(self, out: str | Path) -> None:
        if self.holds(out):
            raise UserError(f"{out} is inside the data's folder; give --out a place outside it")

    def holds(self, path: str | Path) -> bool:
        folders = (folder for source in self.all for folder in source.folders_in_use())
        return any(map(Path(path).resolve().is_relative_to, folders))
