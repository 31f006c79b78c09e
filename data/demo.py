"""The built-in data: cut-outs pasted on photographs, all from scikit-image's bundled pictures.

Each picture used is CC0, in the public domain, or has no known restrictions.
"""

import hashlib
import random
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from data.annotations import Annotation, Box
from data.voc import write_xml
from utils.files import atomic_folder

SPLITS = {"train": 300, "val": 30, "test": 60}
WIDTH, HEIGHT = 320, 240
BACKGROUNDS = ("rocket", "hubble_deep_field", "immunohistochemistry", "brick", "grass", "gravel")
# The photograph that each class is cut from, and the oval's bounds in it.
CUT_OUTS = {
    "astronaut": ("astronaut", (145, 15, 305, 205)),
    "cat": ("chelsea", (70, 20, 400, 295)),
    "coin": ("coins", (314, 155, 380, 218)),
    "cup": ("coffee", (75, 15, 485, 390)),
}
MOST_HIDDEN = 0.35  # of an object's box, by those pasted after it


def demo_folder(cache: Path) -> Path:
    """The data set's folder in the cache. Its name follows this file, so it is never stale."""
    folder = cache / f"demo-{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]}"
    if not folder.is_dir():
        with atomic_folder(folder) as partial:
            write_demo(partial, SPLITS)
    return folder


def write_demo(folder: Path, splits: dict[str, int]) -> None:
    """Write a VOC folder with so many pictures in each split."""
    for name in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (folder / name).mkdir(parents=True)
    backgrounds = [_photograph(name) for name in BACKGROUNDS]
    cut_outs = {name: _oval(*source) for name, source in CUT_OUTS.items()}

    for split, count in splits.items():
        ids = [f"{split}_{number:03}" for number in range(count)]
        (folder / f"ImageSets/Main/{split}.txt").write_text("\n".join(ids) + "\n")
        for image_id in ids:
            scene, names, corners = _scene(backgrounds, cut_outs, random.Random(image_id))
            image = folder / f"JPEGImages/{image_id}.jpg"
            scene.save(image, quality=90)
            boxes = [Box(name, *box) for name, box in zip(names, corners, strict=True)]
            annotation = Annotation(image_id, str(image), (HEIGHT, WIDTH), boxes)
            write_xml(annotation, image.name, folder / f"Annotations/{image_id}.xml")


def _photograph(name: str) -> Image.Image:
    return Image.fromarray(getattr(skimage.data, name)()).convert("RGB")


def _oval(photograph: str, bounds: tuple[int, int, int, int]) -> Image.Image:
    cut_out = _photograph(photograph).crop(bounds)
    mask = Image.new("L", cut_out.size)
    ImageDraw.Draw(mask).ellipse((0, 0, mask.width - 1, mask.height - 1), fill=255)
    cut_out.putalpha(mask)
    return cut_out


def _vary(cut_out: Image.Image, rng: random.Random) -> Image.Image:
    """At another angle, brightness and size, and cropped to what is visible."""
    cut_out = ImageOps.mirror(cut_out) if rng.random() < 0.5 else cut_out
    cut_out = ImageEnhance.Brightness(cut_out).enhance(rng.uniform(0.75, 1.2))
    cut_out = cut_out.rotate(rng.uniform(-25, 25), Image.Resampling.BILINEAR, expand=True)
    side = round(36 * 4 ** rng.random())
    return ImageOps.contain(cut_out.crop(cut_out.getbbox()), (side, side))


def _scene(
    backgrounds: list[Image.Image], cut_outs: dict[str, Image.Image], rng: random.Random
) -> tuple[Image.Image, list[str], list[tuple[int, int, int, int]]]:
    centre, zoom = (rng.random(), rng.random()), rng.uniform(0, 0.25)
    scene = ImageOps.fit(rng.choice(backgrounds), (WIDTH, HEIGHT), bleed=zoom, centering=centre)

    names = []
    boxes: list[tuple[int, int, int, int]] = []
    on_top = np.full((HEIGHT, WIDTH), -1)  # the last box to cover each pixel
    for name in rng.choices(list(cut_outs), k=rng.randint(2, 6)):
        piece = _vary(cut_outs[name], rng)
        x, y = rng.randint(0, WIDTH - piece.width), rng.randint(0, HEIGHT - piece.height)
        covered = on_top.copy()
        covered[y : y + piece.height, x : x + piece.width] = len(boxes)
        shown = [(covered[y1:y2, x1:x2] == i).mean() for i, (x1, y1, x2, y2) in enumerate(boxes)]
        if min(shown, default=1) >= 1 - MOST_HIDDEN:
            scene.paste(piece, (x, y), piece)
            on_top = covered
            names.append(name)
            boxes.append((x, y, x + piece.width, y + piece.height))
    return scene, names, boxes
