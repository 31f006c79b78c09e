"""Random changes to a training picture and its boxes. All draw from PyTorch's generator."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

from utils.boxes import bbox_area, bbox_iou, centre_and_extent, flip_bbox, resize_bbox
from utils.preprocess import IMAGENET_MEAN, resize, to_tensor
from utils.sizing import Sizing

GREY = [round(255 * value) for value in IMAGENET_MEAN]
LEAST_VISIBLE = 0.5  # a box of which a crop leaves less is dropped
SCALES = (0.67, 0.83, 1.0, 1.17, 1.33)  # few, as a GPU records its work for each canvas size
CROP_OVERLAPS, CROP_TRIALS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, None), 40  # None keeps it whole
LUMA = (0.299, 0.587, 0.114)
JITTER = (0.5, 2.0)


class View(NamedTuple):
    """A picture on its way to the model."""

    image: Tensor  # uint8 [3, H, W]
    boxes: Tensor  # [G, 4]
    labels: Tensor  # [G]
    sizing: Sizing  # how it is resized in the end
    others: Sequence["View"] = ()  # more pictures, for a mosaic

    @property
    def size(self) -> tuple[int, int]:
        return self.image.shape[1], self.image.shape[2]

    def resized(self, factor: float = 1) -> "View":
        """At the size that the model wants, times `factor`."""
        return self.scaled(self.sizing.shape(self.size), factor)

    def shrunk(self) -> "View":
        """Resized only if that leaves fewer pixels to work on."""
        smaller = math.prod(self.sizing.shape(self.size)) < math.prod(self.size)
        return self.resized() if smaller else self

    def scaled(self, size: Sequence[int], factor: float) -> "View":
        """At `size` times `factor`."""
        shape = [max(round(side * factor), 1) for side in size]
        boxes = resize_bbox(self.boxes, self.size, shape)
        return self._replace(image=resize(self.image, shape), boxes=boxes)

    def window(self, top: int, left: int, height: int, width: int) -> "View":
        """That part of the picture. What lies beyond its edges is grey."""
        pixels = part = self.image[
            :, max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)
        ]
        if part.shape[1:] != (height, width):
            grey = np.tile(np.array(GREY * width, np.uint8), height).reshape(height, width, 3)
            pixels = torch.from_numpy(grey).permute(2, 0, 1)
            pixels[:, max(-top, 0) :, max(-left, 0) :][:, : part.shape[1], : part.shape[2]] = part

        moved = self.boxes - torch.tensor([left, top] * 2)
        boxes = moved.clamp(min=0).minimum(torch.tensor([width, height] * 2))
        # An ignored region stays, however little is left: nothing in it is background.
        kept = bbox_area(boxes) > LEAST_VISIBLE * bbox_area(moved) * (self.labels >= 0)
        return self._replace(image=pixels, boxes=boxes[kept], labels=self.labels[kept])


def _uniform(low: float = 0, high: float = 1) -> float:
    return low + (high - low) * torch.rand(()).item()


def _anywhere(view: View, height: int, width: int) -> View:
    """A window that lies inside the picture, or that has the picture inside it."""
    top, left = (
        round(_uniform() * (own - n)) for own, n in zip(view.size, (height, width), strict=True)
    )
    return view.window(top, left, height, width)


def mosaic(view: View) -> View:
    """Four pictures around a random point (Bochkovskiy et al. 2020)."""
    height, width = view.sizing.shape(view.size)
    y, x = (round(side * _uniform(0.3, 0.7)) for side in (height, width))
    quarters = [(0, 0, y, x), (0, x, y, width), (y, 0, height, x), (y, x, height, width)]
    image, boxes, labels = torch.empty(3, height, width, dtype=torch.uint8), [], []
    for source, (y1, x1, y2, x2) in zip([view, *view.others], quarters, strict=True):
        part = _anywhere(source.resized(_uniform(0.5, 1.1)), y2 - y1, x2 - x1)
        image[:, y1:y2, x1:x2] = part.image
        boxes.append(part.boxes + torch.tensor([x1, y1] * 2))
        labels.append(part.labels)
    return View(image, torch.cat(boxes), torch.cat(labels), view.sizing)


@torch.inference_mode()  # which makes its many small operations cheaper
def _overlapping_window(objects: Tensor, height: int, width: int) -> list[int]:
    """Top, left, height and width, as `v2.RandomIoUCrop` draws them, with its trials at once."""
    size = torch.tensor([width, height])
    while len(objects) and min(height, width) > 4:
        least = CROP_OVERLAPS[int(torch.randint(len(CROP_OVERLAPS), ()))]
        if least is None:
            break
        extents = (size * torch.empty(CROP_TRIALS, 2).uniform_(0.3, 1)).floor()
        corners = ((size - extents) * torch.rand(CROP_TRIALS, 2)).floor()
        windows, centres = torch.cat([corners, corners + extents], 1), centre_and_extent(objects)[0]
        holds = ((windows[:, None, :2] < centres) & (centres < windows[:, None, 2:])).all(2)
        fits = (holds & (bbox_iou(windows, objects) >= least)).any(1)
        fits &= extents.amax(1) <= 2 * extents.amin(1)
        if fits.any():
            return torch.cat([corners.flip(1), extents.flip(1)], 1)[fits][0].int().tolist()
    return [0, 0, height, width]


def crop(view: View) -> View:
    """SSD's zoom-out, half of the time, then its crop that overlaps some object enough."""
    top = left = 0
    height, width = view.size
    if _uniform() < 0.5:
        padding = v2.RandomZoomOut(p=1).make_params([view.image])["padding"]
        left, top, right, bottom = padding
        height, width = top + height + bottom, left + width + right

    # Only the choice is made on the large canvas; no pixels are laid out on it.
    objects = view.boxes[view.labels >= 0] + torch.tensor([left, top] * 2)
    y, x, rows, columns = _overlapping_window(objects, height, width)
    window = (y - top, x - left, rows, columns)

    # Shrinking first keeps a zoomed-out window of a large picture small.
    shrink = min(max(view.sizing.shape(window[2:])) / min(window[2:]), 1)
    view = view.scaled(view.size, shrink)
    y, x, rows, columns = (round(value * shrink) for value in window)
    return view.window(y, x, max(rows, 1), max(columns, 1))


def jitter(view: View) -> View:
    """Large-scale jitter (Ghiasi et al. 2021): any scale, cut or padded to the usual size."""
    factor = JITTER[0] * (JITTER[1] / JITTER[0]) ** _uniform()
    return _anywhere(view.resized(factor), *view.sizing.shape(view.size))


def multi_scale(view: View) -> View:
    factor, (short, long, mode) = SCALES[int(torch.randint(len(SCALES), ()))], view.sizing
    return view._replace(sizing=Sizing(round(short * factor), round(long * factor), mode))


def colour(view: View) -> View:
    """SSD's brightness, contrast, saturation and hue, without its swapping of channels.

    They are one matrix here, which is quick, and does not depend on the number of threads.
    """
    view = view.shrunk()
    pixels = np.ascontiguousarray(view.image.permute(1, 2, 0))
    choice = v2.RandomPhotometricDistort().make_params([view.image])
    brightness, contrast, saturation = (
        choice[f"{name}_factor"] or 1 for name in ("brightness", "contrast", "saturation")
    )
    # A turn of the hue is one about the grey axis.
    turn, same, grey = 2 * math.pi * (choice["hue_factor"] or 0), np.eye(3), np.full((3, 3), 1 / 3)
    hue = grey + math.cos(turn) * (same - grey) + math.sin(turn) * np.cross(same, [3**-0.5] * 3)
    matrix = brightness * contrast * hue @ (saturation * same + (1 - saturation) * np.array(LUMA))
    shift = brightness * (1 - contrast) * (pixels[::8, ::8].mean((0, 1)) @ LUMA)
    rows = np.column_stack([matrix, [shift] * 3])
    return view._replace(
        image=to_tensor(np.array(Image.fromarray(pixels).convert("RGB", tuple(rows.flat))))
    )


def _mirror(view: View, x_flip: bool, y_flip: bool) -> View:
    view = view.shrunk()
    axes = [axis for axis, wanted in ((2, x_flip), (1, y_flip)) if wanted]
    boxes = flip_bbox(view.boxes, view.size, x_flip, y_flip)
    return view._replace(image=view.image.flip(axes), boxes=boxes) if axes else view


def flip(view: View) -> View:
    return _mirror(view, _uniform() < 0.5, False)


def flip_both(view: View) -> View:
    return _mirror(view, _uniform() < 0.5, _uniform() < 0.5)


# By the name that --augment gives. They run in this order, whichever order names them.
AUGMENTATIONS: dict[str, Callable[[View], View]] = {
    "none": lambda view: view,
    "mosaic": mosaic,
    "crop": crop,
    "jitter": jitter,
    "multi-scale": multi_scale,
    "colour": colour,
    "flip": flip,
    "flip-both": flip_both,
}
# How many views of a picture these can give. The others give a new one every time.
VIEWS = {"none": 1, "flip": 2, "flip-both": 4, "multi-scale": len(SCALES)}
