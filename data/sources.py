"""What `--data` names, and which of its splits serve for what."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data.demo import demo_folder
from data.download import ARCHIVES, download_voc
from data.index import Index, join
from data.voc import VOCFolder
from utils.images import verify_image
from utils.labels import class_order
from utils.messages import UserError, log
from utils.prefetch import prefetch

VALIDATION_NAMES = ("val", "valid", "validation")


class TrainingData(NamedTuple):
    """The three splits share one list of class names."""

    train: Index
    val: Index | None  # only pictures that are in neither of the others
    test: Index | None
    train_name: str


def open_sources(data: str) -> list[VOCFolder]:
    """A folder, the name of a built-in data set, or several of them with commas between."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "frcnn"
    folders = []
    for name in [data] if os.path.exists(data) else filter(None, map(str.strip, data.split(","))):
        # A built-in name yields only to a data set of that name, not to any folder called demo.
        own = Path(name).is_dir() and any(Path(name).rglob("*.xml"))
        if name == "demo" and not own:
            folders.append(VOCFolder(demo_folder(cache)))
        elif name in ARCHIVES and not own:
            folders.append(VOCFolder(download_voc(name, cache)))
        else:
            folders.append(VOCFolder(name))
    if not folders:
        raise UserError(f"--data={data} names no data set")
    return folders


def _label_names(indexes: Sequence[Index]) -> tuple[str, ...]:
    return class_order(name for index in indexes for name in index.label_names)


def read_split(data: str, split: str) -> Index:
    """A split, from each data set that has it."""
    folders = open_sources(data)
    having = [folder for folder in folders if split in folder.splits] or folders
    parts = [folder.read(split) for folder in having]
    return join(parts, _label_names(parts))


def choose_splits(splits: Sequence[str]) -> dict[str, str]:
    """Which split trains, which validates and which tests. Roles without one are left out."""
    named = {split.lower(): split for split in splits}
    if len(splits) == 1:
        return {"train": splits[0]}
    training = ("trainval", "train") if "test" in named else ("train", "trainval")
    wanted = {"train": training, "val": VALIDATION_NAMES, "test": ("test",)}
    found = {role: [named[n] for n in names if n in named] for role, names in wanted.items()}
    return {role: names[0] for role, names in found.items() if names}


def training_data(data: str) -> TrainingData:
    """Read the splits, and find any picture that cannot be decoded before training does."""
    parts: dict[str, list[Index]] = {"train": [], "val": [], "test": []}
    chosen = []
    for folder in open_sources(data):
        roles = choose_splits(folder.splits)
        if "train" not in roles:
            splits = ", ".join(folder.splits)
            raise UserError(f"{folder.root}: has no train or trainval split, only {splits}")
        parts["train"].append(folder.read(roles["train"]))
        chosen.append(f"{roles['train']} of {folder.root}")
        if "test" in roles:
            parts["test"].append(folder.read(roles["test"]))
        if "val" in roles and not folder.contains(roles["train"], roles["val"]):
            parts["val"].append(folder.read(roles["val"]))

    names = _label_names([index for indexes in parts.values() for index in indexes])
    train = join(parts["train"], names)
    val, test = (join(parts[role], names) if parts[role] else None for role in ("val", "test"))
    if not len(train.boxes):
        raise UserError(f"{data}: the training split has no boxes to learn from")

    if test and (shared := np.isin(test.images, train.images).sum()):
        log.warning(f"{shared} test picture(s) are trained on too, which flatters the mAP")
    if val:
        seen = np.isin(val.images, np.concatenate([i.images for i in (train, test) if i]))
        if seen.any():
            log.warning(f"{seen.sum()} validation picture(s) are in another split, and left out")
        val = val.select(~seen)

    name = " and ".join(chosen)
    splits_read = TrainingData(train, _scorable(val, "validation"), _scorable(test, "test"), name)
    for index in filter(None, splits_read[:3]):
        verify_images(index)
    return splits_read


def _scorable(index: Index | None, role: str) -> Index | None:
    if index and index.difficult.all():
        log.warning(f"The {role} split has no boxes to score against, and is not used")
        return None
    return index or None


def verify_images(index: Index) -> None:
    for _ in prefetch(verify_image, index.images, min(os.cpu_count() or 1, 16)):
        pass
