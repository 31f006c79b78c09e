"""The files under a data folder, and finding among them the picture that a label means."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from data.splits import role_of, split_word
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
    return [part for part in re.split(r"[\\/]", path) if part not in ("", ".", "..")]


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
        folder = os.path.dirname(file)
        if folder not in self._places:
            self._places[folder] = _telling(parts_of(os.path.relpath(folder or ".", self.root)))
        return self._places[folder]

    def split_of(self, file: str) -> str | None:
        """The split that a file's folders name, if any."""
        return next(filter(None, map(split_word, self.place(file))), None)

    def near(self, suffix: str) -> dict[tuple[str, ...], list[str]]:
        """Files of one kind, by their place and stem."""
        found = defaultdict(list)
        for file in self.ending(suffix):
            found[self.key(file)].append(file)
        return found

    def key(self, file: str) -> tuple[str, ...]:
        return (*self.place(file), name_key(os.path.basename(file).rpartition(".")[0]))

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
        one_of_each = {os.path.dirname(file): file for file in self.files}.values()
        return {role_of(self.split_of(file) or "") for file in one_of_each}

    def find_picture(self, name: str, source: str, split: str = "") -> str | None:
        """The picture that the file `source` calls `name`, wherever that was written.

        The nearest with that stem wins. Failing that, any that is in no other split's folder.
        """
        *folders, filename = parts_of(name) or [""]
        stem, own = name_key(stem_of(filename)), _telling(folders)
        starts = (self.place(source), (name_key(split),), ())
        for skipped in range(len(own) + 1):
            for start in starts:
                if found := self._by_key.get((*start, *own[skipped:], stem)):
                    return _the_one(found, filename, source)

        role = role_of(split)
        found = self._by_key.get(("", stem), [])
        # A split with no folder of its own may well be drawn from another's.
        if role in self._roles_with_folders - {"", "trainval"}:
            found = [p for p in found if role_of(self.split_of(p) or role) in (role, "trainval")]
        return _the_one(found, filename, source) if found else None


def _telling(folders: Sequence[str]) -> tuple[str, ...]:
    return tuple(name_key(name) for name in folders if not KIND_FOLDER.fullmatch(name))


def _the_one(pictures: list[str], filename: str, source: str) -> str:
    if len(pictures) > 1:
        pictures = [p for p in pictures if os.path.basename(p) == filename] or pictures
    if len(pictures) > 1:
        raise FileError(source, f"could label {pictures[0]} or {pictures[1]}")
    return pictures[0]
