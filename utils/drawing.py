"""Boxes drawn on pictures."""

import colorsys
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont, ImageOps

SYSTEM_FONTS = ("NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "msyh.ttc", "DejaVuSans.ttf")
SHEET_COLUMNS = 3
SHEET_CELL = (480, 360)


def _colour(label: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep any number of hues apart.
    return tuple(round(255 * c) for c in colorsys.hsv_to_rgb((0.15 + label * 0.618) % 1, 0.7, 1))


@lru_cache(maxsize=32)
def _font(size: int, ascii_only: bool) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own has no other letters."""
    for name in () if ascii_only else SYSTEM_FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


def draw_boxes(
    image: ArrayLike,
    label_names: Sequence[str],
    boxes: ArrayLike,
    labels: ArrayLike,
    scores: ArrayLike | None = None,
) -> Image.Image:
    """A copy of a uint8 `[3, H, W]` picture with named boxes on it, the first of them on top."""
    picture = Image.fromarray(np.ascontiguousarray(np.asarray(image).transpose(1, 2, 0)))
    pen = ImageDraw.Draw(picture)
    line = max(round(max(picture.size) / 300), 1)
    font = _font(max(round(max(picture.size) / 45), 10), "".join(label_names).isascii())

    rows = zip(np.asarray(boxes).tolist(), np.asarray(labels).tolist(), strict=True)
    for i, (box, label) in reversed(list(enumerate(rows))):
        text = label_names[label] + ("" if scores is None else f"  {np.asarray(scores)[i]:.2f}")
        _, _, width, height = pen.textbbox((0, 0), f"{text} ", font)
        x, y = max(min(box[0], picture.width - width), 0), max(box[1] - height - line, 0)
        pen.rectangle(box, outline=_colour(label), width=line)
        pen.rectangle((x, y, x + width, y + height + line), fill=_colour(label))
        pen.text((x + line, y), text, "black", font)
    return picture


def contact_sheet(pictures: Sequence[Image.Image]) -> Image.Image:
    """Several pictures in a grid."""
    width, height = SHEET_CELL
    columns, rows = min(len(pictures), SHEET_COLUMNS), -(-len(pictures) // SHEET_COLUMNS)
    sheet = Image.new("RGB", (columns * width, rows * height), "white")
    for i, picture in enumerate(pictures):
        cell = ImageOps.pad(picture, (width - 4, height - 4), color="white")
        sheet.paste(cell, (i % columns * width + 2, i // columns * height + 2))
    return sheet
