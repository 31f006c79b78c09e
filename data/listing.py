"""The files under a data folder, and finding among them the picture that a label means."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import takewhile

from data.splits import group_by_split, role_of, split_word
from utils.folders import list_files
from utils.images import is_image
from utils.labels import name_key
from utils.messages import FileError

# Folders that say what kind of file they hold, and not which picture it is about.
KIND_FOLDER = re.compile(
    r"(jpeg|png)?[-_ ]?(images?|imgs?|pictures|photos)|annotations?|annots?|labels?|xmls?", re.I
)


def parts_of(path: str) -> list[str]:
    """Of a path written on any system."""
    return [part for part in path.replace("\\", "/").split("/") if part not in ("", ".", "..")]


def stem_of(path: str) -> str:
    """The last part, less its suffix if that is a picture's: ids may have dots in them."""
    name = path[max(path.rfind("/"), path.rfind("\\")) + 1 :]
    return name.rpartition(".")[0] if is_image(name) else name


class Listing:
    """Every file under `root`, the data set's folder."""

    def __init__(self, root: str) -> None:
        self.root, self.files = root, list_files(root)
        self._places: dict[str, tuple[str, ...]] = {}

    def ending(self, *suffixes: str) -> list[str]:
        return [file for file in self.files if file.lower().endswith(suffixes)]

    def place(self, file: str) -> tuple[str, ...]:
        """The folders from the root to a file, so that a picture's equal its labels'."""
        folder = file.rpartition(os.sep)[0]
        if folder not in self._places:
            self._places[folder] = telling(parts_of(os.path.relpath(folder or ".", self.root)))
        return self._places[folder]

    def split_of(self, file: str) -> str | None:
        """The split that the nearest of a file's folders names, if any does."""
        return _first_split(reversed(self.place(file)))

    def by_split(
        self, files: Sequence[str], *by_name: Sequence[str | None]
    ) -> dict[str, list[str]]:
        """Files under the splits that their folders name or, failing that, `by_name` does."""
        places = [self.place(file) for file in files]
        distinct = set(places)
        levels = zip(*distinct, strict=False)
        shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
        outermost = {place: _first_split(place[shared:]) for place in distinct}
        nearest = {place: _first_split(reversed(place)) for place in distinct}
        return group_by_split(
            files, [outermost[p] for p in places], *by_name, [nearest[p] for p in places]
        )

    def near(self, suffix: str) -> dict[tuple[str, ...], list[str]]:
        """Files of one kind, by their place and stem."""
        found = defaultdict(list)
        for file in self.ending(suffix):
            found[self.key(file)].append(file)
        return found

    def key(self, file: str) -> tuple[str, ...]:
        return (*self.place(file), name_key(file.rpartition(os.sep)[2].rpartition(".")[0]))

    @cached_property
    def pictures(self) -> list[str]:
        return [file for file in self.files if is_image(file)]

    @cached_property
    def _by_key(self) -> dict[tuple[str, ...], list[str]]:
        """Each picture under its place and stem, and under "" and its stem."""
        found = defaultdict(list)
        for picture in self.pictures:
            key = self.key(picture)
            found[key].append(picture)
            found["", key[-1]].append(picture)
        return dict(found)

    @cached_property
    def _roles_with_folders(self) -> set[str]:
        one_of_each = {file.rpartition(os.sep)[0]: file for file in self.files}.values()
        return {role_of(self.split_of(file) or "") for file in one_of_each}

    @cached_property
    def _picture_places(self) -> set[tuple[str, ...]]:
        """Not the root itself, where a stray preview may lie."""
        one_of_each = {file.rpartition(os.sep)[0]: file for file in self.pictures}
        return {self.place(file) for folder, file in one_of_each.items() if folder != self.root}

    def find_picture(self, name: str, source: str, split: str = "") -> str | None:
        """The picture that the file `source` calls `name`, wherever that was written.

        The nearest with that stem wins. If its own folder is there without it, it is missing.
        With no such folder, any will do that is in no other split's.
        """
        *folders, filename = parts_of(name) or [""]
        stem, own = name_key(stem_of(filename)), telling(folders)
        starts = (self.place(source), (name_key(split),), ())
        for skipped in range(len(own) + 1):
            places = [(*start, *own[skipped:]) for start in starts]
            for place in places:
                if found := self._by_key.get((*place, stem)):
                    return _the_one(found, filename, source)
            if not self._picture_places.isdisjoint(places):
                return None

        role = role_of(split)
        found = self._by_key.get(("", stem), [])
        # A split with no folder of its own may well be drawn from another's.
        if role in self._roles_with_folders - {"", "trainval"}:
            found = [p for p in found if role_of(self.split_of(p) or role) in (role, "trainval")]
        return _the_one(found, filename, source) if found else None


def telling(folders: Sequence[str]) -> tuple[str, ...]:
    return tuple(name_key(name) for name in folders if not KIND_FOLDER.fullmatch(name))


def _first_split(folders: Iterable[str]) -> str | None:
    return next(filter(None, map(split_word, folders)), None)


def _the_one(pictures: list[str], filename: str, source: str) -> str:
    if len(pictures) > 1:
        pictures = [p for p in pictures if os.path.basename(p) == filename] or pictures
    if len(pictures) > 1:
        raise FileError(source, f"could label {pictures[0]} or {pictures[1]}")
    return pictures[0]
