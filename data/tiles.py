"""A split's tiles, as an index of their own. Each picture is decoded once, however many it has."""

import io
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from data.augment import LEAST_VISIBLE
from data.index import Index
from utils import ranks
from utils.fitting import Objects
from utils.images import read_image
from utils.prefetch import prefetch
from utils.tiling import GROWTH, OVERLAP, tiles_of

QUALITY = 97  # JPEG, as PNG is slow to write; at this quality it loses little


def plan_tiles(index: Index, side: int) -> Index:
    """The tiles' sizes and boxes, without their pixels."""
    if not side:
        return index
    images: list[str] = []
    sizes, owners, rows, boxes, ignored = [], [], [], [], []
    for picture, size in enumerate(index.sizes.tolist()):
        own = np.r_[index.rows(picture)]
        whole = index.boxes[own]
        for tile in tiles_of(size, side):
            left, top, right, bottom = tile.window
            inside = whole.clip((left, top) * 2, (right, bottom) * 2) - (left, top) * 2
            visible = _areas(inside) / _areas(whole)
            # A sliver, or what smaller tiles teach, is neither an object nor background.
            ignored.append(((visible <= LEAST_VISIBLE) | tile.too_small(whole))[visible > 0])
            rows.append(own[visible > 0])
            boxes.append(inside[visible > 0])
            owners.append(np.full(len(rows[-1]), len(images)))
            images.append(f"{index.images[picture]} at {left},{top}")
            sizes.append((bottom - top, right - left))

    kept, unclear = np.concatenate(rows), np.concatenate(ignored)
    return Index(
        index.label_names,
        images=np.array(images),
        spans=np.zeros((len(images), 2), np.int64),
        sizes=np.array(sizes),
        ids=np.arange(len(images)),
        owners=np.concatenate(owners),
        boxes=np.concatenate(boxes).astype(np.float32),
        labels=index.labels[kept],
        difficult=index.difficult[kept] | unclear,
        crowd=index.crowd[kept] | unclear,
        areas=index.areas[kept],
    )


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def _write_tiles(index: Index, side: int, path: Path) -> np.ndarray:
    """Add the tiles of `plan_tiles` to one file, and give their offsets and lengths in it."""

    def cut(picture: int) -> list[bytes]:
        image, encoded = Image.fromarray(read_image(index.file(picture))), []
        for tile in tiles_of((image.height, image.width), side):
            part, content = image.crop(tile.window), io.BytesIO()
            # JPEG has no room for a side of over 65,500 pixels.
            part.save(
                content,
                "PNG" if max(part.size) > 65_000 else "JPEG",
                quality=QUALITY,
                subsampling=0,
            )
            encoded.append(content.getvalue())
        return encoded

    spans = []
    with path.open("ab") as file:
        file.write(b"\0")  # an offset of 0 stands for a file of its own
        pictures = prefetch(cut, range(len(index)), threads=2)
        for tiles in tqdm(pictures, "cutting tiles", len(index), leave=False, unit=" images"):
            spans += [(file.tell(), file.write(content)) for content in tiles]
    return np.array(spans, np.int64)


def cut_tiles(index: Index, side: int, path: Path) -> Index:
    """`plan_tiles`, with their pixels added to the file at `path`."""
    if not side:
        return index
    tiles, spans = plan_tiles(index, side), ranks.on_first(lambda: _write_tiles(index, side, path))
    names = [str(path / os.path.basename(name)) for name in tiles.images.tolist()]
    return replace(tiles, images=np.array(names), spans=spans)


def objects_in_tiles(index: Index, side: int) -> Objects:
    """Every box, with the size of the smallest tile that can hold it in place of its picture's."""
    sizes = index.sizes[index.owners]
    if side:
        longest = (index.boxes[:, 2:] - index.boxes[:, :2]).max(1)
        steps = np.ceil(np.emath.logn(GROWTH, (longest / (OVERLAP * side)).clip(1)))
        sizes = np.minimum(sizes, side * GROWTH ** steps.astype(int)[:, None])
    return Objects(index.boxes, index.labels, sizes)
