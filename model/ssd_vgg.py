"""The first two of SSD's maps, from VGG16 as in the paper."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from config import ModelConfig
from model.backbones import Backbone, vgg16_layers
from model.imagenet import Pretrained

CONV4_3 = 22  # its place among VGG16's layers
SHORTEST = 0.01  # a shorter cell is rounding error on blank padding, and must not be blown up


def _sampled(
    owner: nn.Module, name: str, steps: Sequence[int], gain: float, **geometry: Any
) -> nn.Conv2d:
    """Every so many of a layer's weights. The layer itself, of up to 400 MB, is let go."""
    whole = owner._modules.pop(name).state_dict()  # type: ignore[union-attr]
    weight = whole["weight"][tuple(slice(None, None, step) for step in steps)] * gain
    conv = nn.Conv2d(weight.shape[1], len(weight), weight.shape[2], device="meta", **geometry)
    conv.weight, conv.bias = nn.Parameter(weight), nn.Parameter(whole["bias"][:: steps[0]].clone())
    return conv


class SSDVGG16(nn.Module):
    """conv4_3 and fc7 (section 3)."""

    def __init__(self, config: ModelConfig, pretrained: Pretrained) -> None:
        super().__init__()
        self.layers, fully_connected = vgg16_layers(config, pretrained)
        for layer in self.layers:
            if isinstance(layer, nn.MaxPool2d):
                layer.ceil_mode = True  # 75 cells become 38, not 37

        # fc6 and fc7 become convolutions, with a sample of ImageNet's weights. Those that stay
        # are scaled up for those that go, or else fc7's values would be too small to learn from.
        fc7 = _sampled(fully_connected, "fc2", (4, 4, 1, 1), gain=4)
        fc6 = _sampled(fully_connected, "fc1", (4, 1, 3, 3), gain=49 / 9, padding=6, dilation=6)
        self.layers.extend([nn.MaxPool2d(3, 1, 1), fc6, nn.ReLU(True), fc7, nn.ReLU(True)])
        self.layers.taps = (CONV4_3, len(self.layers) - 1)

        # conv4_3's values are far larger than the others', so each cell gets a learnt length.
        self.scale = nn.Parameter(torch.full((512,), 20.0))

    def forward(self, images: Tensor) -> list[Tensor]:
        conv4_3, fc7 = self.layers(images)
        directions = F.normalize(conv4_3.float(), dim=1, eps=SHORTEST)
        return [directions * self.scale[:, None, None], fc7]


def ssd_vgg16(config: ModelConfig, pretrained: Pretrained) -> Backbone:
    return Backbone(SSDVGG16(config, pretrained), (512, 1024), (8, 16))
