"""Pictures with their boxes, one example at a time."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from data.index import Index
from data.sources import Sources
from utils.preprocess import to_tensor


class BboxDataset(torch.utils.data.Dataset):
    """The examples of an index.

    Boxes marked difficult are left out unless `use_difficult`. With `return_difficult`, an
    example has a fourth item that says which of its boxes are.
    """

    def __init__(self, index: Index, use_difficult: bool = False, return_difficult: bool = False):
        self.index, self.label_names = index, index.label_names
        self.use_difficult, self.return_difficult = use_difficult, return_difficult

    def __len__(self) -> int:
        return len(self.index)

    def get_example(self, i: int) -> tuple[Tensor, ...]:
        """uint8 RGB `[3, H, W]`, boxes `[G, 4]`, and their places in `label_names` `[G]`."""
        rows = self.index.rows(range(len(self))[i])
        columns = (self.index.boxes, self.index.labels, self.index.difficult)
        wanted = ~self.index.difficult[rows] | self.use_difficult
        boxes, labels, difficult = (torch.from_numpy(column[rows][wanted]) for column in columns)
        example = (to_tensor(self.index.file(i)), boxes, labels)
        return (*example, difficult) if self.return_difficult else example

    __getitem__ = get_example


class VOCBboxDataset(BboxDataset):
    """One split of a VOC folder, or of anything else that `--data` takes.

    Without `label_names`, the classes are those of all its splits.
    """

    def __init__(
        self,
        data_dir: str | Path,
        split: str = "trainval",
        use_difficult: bool = False,
        return_difficult: bool = False,
        label_names: Sequence[str] | None = None,
    ):
        sources = Sources(os.fspath(data_dir))
        index = sources.for_scoring(split).pictures
        names = label_names or sources.label_names([sources.read(s) for s in sources.splits])
        super().__init__(index.relabel(names), use_difficult, return_difficult)
