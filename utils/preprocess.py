"""From a user's picture to the network's input: a uint8 tensor, resized, then normalised."""

import os
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from utils.images import Embedded, read_image, to_rgb
from utils.messages import UserError

Picture = str | os.PathLike | Embedded | Image.Image | np.ndarray | Tensor

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# These are RGB means on BGR planes. The published weights learnt it so.
CAFFE_MEAN, CAFFE_STD = (122.7717 / 255, 115.9465 / 255, 102.9801 / 255), (1 / 255,) * 3


def to_tensor(picture: Picture) -> Tensor:
    """uint8 RGB `[3, H, W]` from a path, a PIL image, an array or a tensor.

    Arrays and tensors are grey, RGB or RGBA, with the channels first, last or absent.
    """
    if isinstance(picture, str | os.PathLike | Embedded):
        picture = read_image(picture if isinstance(picture, Embedded) else os.fspath(picture))
    elif isinstance(picture, Image.Image):
        picture = to_rgb(picture)

    if isinstance(picture, Tensor):
        pixels, likely_axes = picture.detach().cpu(), (0, 2)
    else:
        pixels, likely_axes = torch.from_numpy(np.require(picture, requirements=["C", "W"])), (2, 0)
    if pixels.ndim == 2:
        pixels = pixels.unsqueeze(likely_axes[0])
    axes = [a for a in likely_axes if pixels.ndim == 3 and pixels.shape[a] in (1, 3, 4)]
    if not axes or not pixels.numel():
        raise UserError(f"a picture needs 1, 3 or 4 channels, not the shape {tuple(pixels.shape)}")
    return _to_uint8(pixels.movedim(axes[0], 0)[:3]).expand(3, -1, -1)


def _to_uint8(pixels: Tensor) -> Tensor:
    if pixels.dtype == torch.uint8:
        return pixels
    if pixels.dtype == torch.uint16:
        return (pixels.int() >> 8).byte()
    values = pixels.float()
    # The margins allow for the overshoot that interpolation leaves.
    if pixels.dtype == torch.bool or (pixels.is_floating_point() and values.max() < 1.5):
        values = values * 255
    if not (values.min() >= -values.max() / 4 and values.max() < 384):
        raise UserError("pixels must lie in 0..255, or in 0..1 as floats; do not normalise them")
    return values.round().clamp(0, 255).byte()


def resize(image: Tensor, shape: Sequence[int]) -> Tensor:
    if tuple(shape) == image.shape[1:]:
        return image
    # With any other stride along the batch, the result would come back in planes, and later.
    pixels = image.permute(1, 2, 0).contiguous()[None].permute(0, 3, 1, 2)
    return F.interpolate(pixels, tuple(shape), mode="bilinear", antialias=True)[0]


class Normalize(nn.Module):
    """uint8 RGB to what the backbone was trained on, and back. Channels are axis -3.

    `mean` and `std` are for pixels from 0 to 1. They are saved with the weights.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        bgr: bool = False,
    ) -> None:
        super().__init__()
        self.bgr = bgr
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor([255 * x for x in values]).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return ((images.flip(-3) if self.bgr else images) - self.mean) / self.std

    def inverse(self, normalized: Tensor) -> Tensor:
        """uint8 RGB again, for display."""
        images = (normalized * self.std + self.mean).round().clamp(0, 255).byte()
        return images.flip(-3) if self.bgr else images
