"""Random changes to a training picture and its boxes. All draw from PyTorch's generator."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from utils.boxes import bbox_area, flip_bbox, resize_bbox
from utils.preprocess import IMAGENET_MEAN, resize, to_tensor
from utils.sizing import Sizing

GREY = [round(255 * value) for value in IMAGENET_MEAN]
LEAST_VISIBLE = 0.5  # a box of which a crop leaves less is dropped
SCALES = (0.67, 0.83, 1.0, 1.17, 1.33)  # few, as a GPU records its work for each canvas size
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

    def scaled(self, size: Sequence[int], factor: float) -> "View":
        """At `size` times `factor`."""
        shape = [max(round(side * factor), 1) for side in size]
        boxes = resize_bbox(self.boxes, self.size, shape)
        return self._replace(image=resize(self.image, shape), boxes=boxes)

    def window(self, top: int, left: int, height: int, width: int) -> "View":
        """That part of the picture. What lies beyond its edges is grey."""
        pixels = torch.tensor(GREY, dtype=torch.uint8).repeat(height, width, 1).permute(2, 0, 1)
        part = self.image[
            :, max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)
        ]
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
    choice = {"top": 0, "left": 0, "height": height, "width": width}
    if len(objects) and min(height, width) > 4:
        boxes = tv_tensors.BoundingBoxes(objects, format="XYXY", canvas_size=(height, width))
        choice |= v2.RandomIoUCrop().make_params([boxes])
    window = (choice["top"] - top, choice["left"] - left, choice["height"], choice["width"])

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
    """SSD's brightness, contrast, saturation and hue, without its swapping of channels."""
    view = view.resized()
    distort = v2.RandomPhotometricDistort()
    choice = distort.make_params([view.image]) | {"channel_permutation": None}
    # On a tensor, the result would depend on the number of threads, and so on --num-workers.
    picture = distort.transform(v2.functional.to_pil_image(view.image), choice)
    return view._replace(image=to_tensor(picture))


def _mirror(view: View, x_flip: bool, y_flip: bool) -> View:
    view = view.resized()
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
