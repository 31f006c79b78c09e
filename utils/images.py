"""Picture files, read as a viewer shows them: upright, in 8-bit RGB."""

import io
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from utils.messages import FileError, first_line

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp")
MAX_PIXELS = 256_000_000
UPRIGHT = {  # what each EXIF orientation asks for
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns above its setting and refuses above twice that. Its own would refuse some phones'.
if Image.MAX_IMAGE_PIXELS:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class Embedded(NamedTuple):
    """A picture file that is stored inside a larger one."""

    container: str
    name: str
    offset: int
    length: int

    def __str__(self) -> str:
        return os.path.join(self.container, self.name)


ImageFile = str | Embedded


def is_image(path: str) -> bool:
    """By name alone. Hidden files, such as macOS's `._photo.jpg`, are no pictures."""
    return path.lower().endswith(IMAGE_SUFFIXES) and path[path.rfind(os.sep) + 1] != "."


def exists(image: ImageFile) -> bool:
    return isinstance(image, Embedded) or os.path.isfile(image)


def open_bytes(image: ImageFile) -> BinaryIO:
    if not isinstance(image, Embedded):
        return open(image, "rb")
    with open(image.container, "rb") as container:
        container.seek(image.offset)
        return io.BytesIO(container.read(image.length))


def copy_image(image: ImageFile, path: Path) -> None:
    """Byte for byte. A picture that several splits share is copied once."""
    if not path.exists():
        with open_bytes(image) as original, path.open("wb") as copy:
            shutil.copyfileobj(original, copy)


@contextmanager
def open_image(path: ImageFile) -> Iterator[Image.Image]:
    """Open a picture. Failing to decode it, now or inside the block, names the file."""
    try:
        # Given a name, Pillow maps the file into memory, and then garbles a rotated TIFF.
        with open_bytes(path) as file, Image.open(file) as image:
            yield image
    except UnidentifiedImageError:
        raise FileError(path, "not a picture, or a damaged one") from None
    except Image.DecompressionBombError:
        raise FileError(path, f"over the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise FileError(path, f"cannot read the picture: {first_line(error)}") from None


def _orientation(image: Image.Image) -> int:
    # A PNG's own getexif decodes all its pixels, in case the EXIF comes after them.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    return orientation if orientation in UPRIGHT else 1


def to_rgb(image: Image.Image, orientation: int | None = None) -> np.ndarray:
    """uint8 `[H, W, 3]`."""
    # Pillow turns a TIFF by itself. Its exif_transpose fails on any other tag of a wrong type.
    turn = UPRIGHT.get(orientation or _orientation(image))
    if turn is not None and image.format != "TIFF":
        image = image.transpose(turn)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values at 255.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    return np.array(image.convert("RGB"))


def read_image(path: ImageFile) -> np.ndarray:
    """uint8 `[H, W, 3]`."""
    with open_image(path) as image:
        return to_rgb(image, read_header(path)[2])  # the one that placed its boxes


def read_header(path: ImageFile) -> tuple[int, int, int]:
    """The height and width of the upright picture, and the file's EXIF orientation (1 to 8)."""
    # Indexing is mostly this call, and on a JPEG imagesize takes under half of Pillow's time.
    with suppress(ImportError, OSError, ValueError), open_bytes(path) as file:
        if file.read(2) == b"\xff\xd8":
            import imagesize

            file.seek(0)
            info = imagesize.get_info(file, dpi=False, colors=False, channels=False)
            if min(info.height, info.width) > 0:
                return info.height, info.width, info.rotation if info.rotation in UPRIGHT else 1

    with open_image(path) as image:
        orientation = _orientation(image)
        # Pillow turns a TIFF's size as it opens the file, and other formats' only when asked.
        if orientation in (5, 6, 7, 8) and image.format != "TIFF":
            return image.width, image.height, orientation
        return image.height, image.width, orientation


def verify_image(path: ImageFile) -> None:
    """Raise if the picture cannot be decoded to its end."""
    with open_image(path) as image:
        image.draft(None, (1, 1))  # a JPEG then decodes at an eighth of its size
        to_rgb(image)
