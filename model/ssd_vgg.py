"""The first two of SSD's maps, from VGG16 as in the paper."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from config import ModelConfig
from model.backbones import Backbone, vgg16_layers
from model.imagenet import Pretrained

CONV4_3 = 22  # its place among VGG16's layers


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
        fc6, fc7 = nn.Conv2d(512, 1024, 3, padding=6, dilation=6), nn.Conv2d(1024, 1024, 1)
        whole6, whole7 = fully_connected.fc1, fully_connected.fc2
        weight6, weight7 = whole6.weight[::4, :, ::3, ::3] * 49 / 9, whole7.weight[::4, ::4] * 4
        fc6.load_state_dict({"weight": weight6, "bias": whole6.bias[::4]})
        fc7.load_state_dict({"weight": weight7, "bias": whole7.bias[::4]})
        self.layers.extend([nn.MaxPool2d(3, 1, 1), fc6, nn.ReLU(True), fc7, nn.ReLU(True)])
        self.layers.taps = (CONV4_3, len(self.layers) - 1)

        # conv4_3's values are far larger than the others', so each cell gets a learnt length.
        self.scale = nn.Parameter(torch.full((512,), 20.0))

    def forward(self, images: Tensor) -> list[Tensor]:
        conv4_3, fc7 = self.layers(images)
        return [F.normalize(conv4_3.float(), dim=1) * self.scale[:, None, None], fc7]


def ssd_vgg16(config: ModelConfig, pretrained: Pretrained) -> Backbone:
    return Backbone(SSDVGG16(config, pretrained), (512, 1024), (8, 16))
