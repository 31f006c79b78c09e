"""Picture files, read as a viewer shows them: upright, in 8-bit RGB."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from utils.messages import UserError, first_line

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")


def is_image(path: Path) -> bool:
    """By name alone. Hidden files, such as macOS's `._photo.jpg`, are no pictures."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


@contextmanager
def open_image(path: str | Path) -> Iterator[Image.Image]:
    """Open a picture. Failing to decode it, now or inside the block, names the file."""
    try:
        # Given a name, Pillow maps the file into memory, and then garbles a rotated TIFF.
        with open(path, "rb") as file, Image.open(file) as image:
            yield image
    except UnidentifiedImageError:
        raise UserError(f"{path}: not a picture, or a damaged one") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{path}: cannot read the picture: {first_line(error)}") from None


def to_rgb(image: Image.Image) -> np.ndarray:
    """uint8 `[H, W, 3]`."""
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values at 255.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    return np.array(image.convert("RGB"))


def read_image(path: str | Path) -> np.ndarray:
    """uint8 `[H, W, 3]`."""
    with open_image(path) as image:
        return to_rgb(image)


def read_header(path: str | Path) -> tuple[int, int, int]:
    """The height and width of the upright picture, and the file's EXIF orientation (1 to 8)."""
    with open_image(path) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        # Pillow turns a TIFF's size as it opens the file, and other formats' only when asked.
        if orientation in (5, 6, 7, 8) and image.format != "TIFF":
            return image.width, image.height, orientation
        return image.height, image.width, orientation


def verify_image(path: str | Path) -> None:
    """Raise if the picture cannot be decoded to its end."""
    with open_image(path) as image:
        image.draft(None, (1, 1))  # a JPEG then decodes at an eighth of its size
        to_rgb(image)
